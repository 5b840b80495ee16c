// Plots a case's cost figures when its entry is opened. cost_history.py says what a point holds.
const PLOT = { left: 56, right: 352, top: 8, bottom: 58 };

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function costInWords(value, unit) {
  const power = unit === "bytes" ? Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4) : 0;
  const number = (value / 1024 ** power).toLocaleString("en", { maximumSignificantDigits: 3 });
  return unit === "bytes" ? `${number} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}` : number;
}

// `names` are those of all nights or builds, and `brief` shortens one for the axis.
function costPlot(title, points, unit, names, brief) {
  const { left, right, top, bottom } = PLOT;
  const highest = Math.max(...points.map(([, , , most]) => most));
  const x = place => (names.length > 1 ? left + 8 + ((right - left - 16) * place) / (names.length - 1) : (left + right) / 2);
  const y = value => bottom - (bottom - top) * (value / highest || 0);
  const caption = element("figcaption", {}, title);
  const marks = points.flatMap(([place, median, least, most, device]) => {
    const range = least < most ? `, from ${costInWords(least, unit)} to ${costInWords(most, unit)} (on ${device})` : "";
    const words = `${names[place]}: ${costInWords(median, unit)}${range}`;
    const dot = shape("circle", { cx: x(place), cy: y(median), r: 2.5 }, shape("title", {}, words));
    dot.addEventListener("click", () => (caption.textContent = words));
    return [shape("path", { class: "range", d: `M${x(place)} ${y(least)}V${y(most)}` }), dot];
  });
  const label = (text, at, height, anchor) => shape("text", { x: at, y: height, "text-anchor": anchor }, text);
  const ends = names.length > 1 ? [[0, left, "start"], [names.length - 1, right, "end"]] : [[0, x(0), "middle"]];
  const plot = shape(
    "svg",
    { viewBox: "0 0 360 74", role: "img", "aria-label": title },
    shape("path", { class: "frame", d: `M${left} ${top}H${right}M${left} ${bottom}H${right}` }),
    label(highest ? costInWords(highest, unit) : "", left - 4, top + 3, "end"),
    label("0", left - 4, bottom + 3, "end"),
    ...ends.map(([place, at, anchor]) => label(brief(names[place]), at, bottom + 13, anchor)),
    shape("polyline", { class: "line", points: points.map(([place, median]) => `${x(place)},${y(median)}`).join(" ") }),
    ...marks,
  );
  return element("figure", {}, plot, caption);
}

// Names a build by the first thing in which it differs from another.
function briefBuild(name, builds) {
  const parts = name.split(", ");
  return (parts.find(part => builds.some(other => !other.split(", ").includes(part))) ?? parts[0]).slice(0, 28);
}

function plotCosts(entry) {
  if (!entry.open || entry.querySelector("svg")) return;
  const builds = JSON.parse(entry.closest("section").dataset.builds);
  for (const row of all(".cost", entry)) {
    const [unit, byNight, byBuild] = JSON.parse(row.dataset.series);
    if (!byNight.length) continue;
    row.append(
      costPlot("by night", byNight, unit, nights, name => name.replace(" UTC", "").slice(-28)),
      costPlot("by build", byBuild, unit, builds, name => briefBuild(name, builds)),
    );
  }
}

for (const entry of all("#costs .entry")) {
  entry.addEventListener("toggle", () => plotCosts(entry));
  plotCosts(entry);
}

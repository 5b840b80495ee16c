// Finds any case, and shows it by device and night. history.py says how the runs are packed.
const { words, nights, runs } = JSON.parse(document.getElementById("history").textContent);
const found = document.getElementById("found");
const SHOWN_CASES = 30;
const GOOD = ["passed", "fixed"];
const NEUTRAL = ["skipped", "known"];
let unpacked;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

// By device, night and part: the columns.
const unpackAll = () => Promise.all(runs.map(([, own]) => Promise.all(own.map(parts => Promise.all(parts.map(unpack))))));

function resultCell(parts, id) {
  const columns = parts.find(([ids]) => ids.includes(id));
  if (!columns) return element("td", { className: "quiet" }, "–");
  const row = columns[0].indexOf(id);
  const [, outcome, examples, judged, unit, worst] = columns.map(column => column[row]);
  const notes = [];
  if (examples) notes.push(`${examples.toLocaleString("en")} inputs`);
  if (judged) notes.push(`${judged.toLocaleString("en")} ${words[unit]}`);
  // It is the worst of the results that were allowed, so it says nothing of a failure or a known defect.
  if (worst !== null && GOOD.includes(words[outcome])) notes.push(`worst allowed error ${worst}% of its tolerance`);
  const className = GOOD.includes(words[outcome]) ? "passed" : NEUTRAL.includes(words[outcome]) ? "skipped" : "failed";
  return element("td", { className }, words[outcome].replace("_", " "), ...notes.map(note => element("small", {}, note)));
}

function resultTable(devices, id) {
  const newestFirst = cells => cells.reverse();
  const heading = element("tr", {}, element("td", {}), ...newestFirst(nights.map(title => element("th", { scope: "col" }, title))));
  const rows = devices.map((own, n) =>
    element("tr", {}, element("th", { scope: "row" }, runs[n][0]), ...newestFirst(own.map(parts => resultCell(parts, id)))),
  );
  return element("div", { className: "scroll entries" }, element("table", { className: "grid" }, heading, ...rows));
}

const search = document.querySelector("#cases input");
search.addEventListener("input", async () => {
  unpacked ??= unpackAll().then(devices => ({ devices, ids: [...new Set(devices.flat(2).flatMap(([ids]) => ids))] }));
  const { devices, ids } = await unpacked;
  const wanted = search.value.trim().toLowerCase().split(/\s+/).filter(Boolean);
  const matches = ids.filter(id => wanted.length && wanted.every(word => words[id].toLowerCase().includes(word)));
  matches.sort((one, other) => words[one].length - words[other].length);
  const entries = matches.slice(0, SHOWN_CASES).map((id, n) => {
    const entry = element("details", {}, element("summary", {}, element("code", {}, words[id])));
    const fill = () => entry.children.length > 1 || entry.append(resultTable(devices, id));
    entry.addEventListener("toggle", fill);
    if (n === 0) fill();
    return Object.assign(entry, { open: n === 0 });
  });
  const more = matches.length - entries.length;
  const note = more ? `and ${more} more` : wanted.length && !matches.length ? "No case has such an id." : "";
  found.replaceChildren(...entries, element("p", { className: "quiet" }, note));
});

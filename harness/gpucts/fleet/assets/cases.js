// Finds any case, and shows it by device and night. history.py says how the runs are packed.
const { words, nights, runs } = JSON.parse(document.getElementById("history").textContent);
const found = document.getElementById("found");
const SHOWN_CASES = 30;
const GOOD = ["passed", "fixed"];
const NEUTRAL = ["skipped", "known"];
let unpacked;

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

// By device, night and part: the columns.
const unpackAll = () => Promise.all(runs.map(([, own]) => Promise.all(own.map(parts => Promise.all(parts.map(unpack))))));

// The page holds the whole diagnosis of each device's latest run, and the start of an earlier one's.
function diagnosisLink(text, device, id, night, diagnosis, panel) {
  const isLatest = !runs[device][1].slice(night + 1).some(parts => parts.length);
  const entry = all("#failures .entry").find(({ dataset }) => dataset.device === runs[device][0] && dataset.case === words[id]);
  if (isLatest && entry) return element("a", { href: `#${entry.id}` }, text);
  const show = () => {
    panel.replaceChildren(element("p", {}, `On ${runs[device][0]}, ${nights[night]}:`), element("pre", {}, diagnosis));
    panel.scrollIntoView({ block: "nearest" });
  };
  return element("button", { type: "button", className: "link", onclick: show }, text);
}

function resultCell(parts, device, id, night, panel) {
  const columns = parts.find(([ids]) => ids.includes(id));
  if (!columns) return element("td", { className: "quiet" }, "–");
  const row = columns[0].indexOf(id);
  const [, outcome, examples, judged, unit, worst, diagnosis] = columns.map(column => column[row]);
  const notes = [];
  if (examples) notes.push(`${examples.toLocaleString("en")} inputs`);
  if (judged) notes.push(`${judged.toLocaleString("en")} ${words[unit]}`);
  // It is the worst of the results that were allowed, so it says nothing of a failure or a known defect.
  if (worst !== null && GOOD.includes(words[outcome])) notes.push(`worst allowed error ${worst}% of its tolerance`);
  const className = GOOD.includes(words[outcome]) ? "passed" : NEUTRAL.includes(words[outcome]) ? "skipped" : "failed";
  const text = words[outcome].replace("_", " ");
  const title = className === "failed" ? diagnosisLink(text, device, id, night, diagnosis, panel) : text;
  return element("td", { className }, title, ...notes.map(note => element("small", {}, note)));
}

function showResults(entry, devices, id) {
  const panel = element("div", { className: "diagnosis" });
  const heading = element("tr", {}, element("td", {}), ...nights.map(title => element("th", { scope: "col" }, title)));
  const rows = devices.map((own, device) => {
    const cells = own.map((parts, night) => resultCell(parts, device, id, night, panel));
    return element("tr", {}, element("th", { scope: "row" }, runs[device][0]), ...cells);
  });
  const box = element("div", { className: "scroll nights" }, element("table", { className: "grid" }, heading, ...rows));
  entry.append(box, panel);
  hintAtScrolling(box);
}

// Whether a pasted line, such as "op.sum on cuda-0 failed" or a reproducer's path, holds this whole id.
function holdsId(text, id) {
  const pieces = text.split(id);
  return pieces.slice(1).some((after, n) => !/[\w.-]$/.test(pieces[n]) && !/^([\w-]|\.(?!json\b|py\b)\w)/.test(after));
}

const search = document.querySelector("#cases input");
search.addEventListener("input", async () => {
  unpacked ??= unpackAll().then(devices => ({ devices, ids: [...new Set(devices.flat(2).flatMap(([ids]) => ids))] }));
  const { devices, ids } = await unpacked;
  const wanted = wordsOf(search.value);
  const pasted = ids.filter(id => holdsId(wanted.join(" "), wordsOf(words[id]).join(" ")));
  const partial = ids.filter(id => wanted.length && wanted.every(word => words[id].toLowerCase().includes(word)));
  const shortestFirst = (one, other) => words[one].length - words[other].length;
  const candidates = [...new Set([...pasted.sort(shortestFirst).reverse(), ...partial.sort(shortestFirst)])];
  const entries = candidates.slice(0, SHOWN_CASES).map((id, n) => {
    const entry = element("details", {}, element("summary", {}, element("code", {}, words[id])));
    const fill = () => entry.children.length > 1 || showResults(entry, devices, id);
    entry.addEventListener("toggle", fill);
    if (n === 0) fill();
    return Object.assign(entry, { open: n === 0 });
  });
  const more = candidates.length - entries.length;
  const note = more ? `and ${more} more: type more of the id` : wanted.length && !entries.length ? "No case has such an id." : "";
  found.replaceChildren(...entries, element("p", { className: "quiet" }, note));
});

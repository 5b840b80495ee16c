"use strict";
// Filters, links and copy buttons. Without any script, the page still shows every failure.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const wordsOf = text => text.toLowerCase().split(/\s+/).filter(Boolean);
const COPIED_MILLISECONDS = 1500;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// "@device/subsystem" and "@device", as set by links, must match whole: cuda-1 is not cuda-10.
const isAt = (place, word) => `@${place}/`.startsWith(`${word}/`);

function matches(part, words) {
  const places = wordsOf(part.dataset.place);
  const text = `${part.dataset.place} ${part.textContent}`.toLowerCase();
  return words.every(word => (word[0] === "@" ? places.some(place => isAt(place, word)) : text.includes(word)));
}

// Narrows a reason for skipping to the cases of the wanted device and subsystem, and counts them.
function narrowSkips(entry, words) {
  const wanted = words.filter(word => word[0] === "@");
  let count = 0;
  for (const row of all(".skipped-cases", entry)) {
    const places = wordsOf(row.dataset.place).filter(place => wanted.every(word => isAt(place, word)));
    row.hidden = !places.length;
    count += places.length * row.dataset.cases;
  }
  entry.querySelector(".count").textContent = `${count.toLocaleString("en")} skipped`;
}

// Hides the entries of a list that do not match, and those past its limit. Returns how many match.
function filterList(list, isWanted) {
  const entries = all(".entry", list);
  const wanted = entries.filter(isWanted);
  const shown = new Set(wanted.slice(0, list.dataset.limit));
  for (const entry of entries) entry.hidden = !shown.has(entry);
  const rest = wanted.length - shown.size;
  Object.assign(list.querySelector(".more"), { hidden: !rest, textContent: `Show ${rest.toLocaleString("en")} more` });
  return wanted.length;
}

function filter(section) {
  const words = wordsOf(section.querySelector("input[type=search]").value);
  let found = 0;
  for (const list of all(".entries", section)) {
    const count = filterList(list, entry => matches(entry, words));
    const group = list.closest(".group");
    if (group) Object.assign(group, { hidden: !count, open: group.open || words.length > 0 });
    found += count;
  }
  if (section.id === "skips") for (const entry of all(".entry", section)) narrowSkips(entry, words);
  const status = section.querySelector(".status");
  const total = `${all(".entry", section).length.toLocaleString("en")} ${status.dataset.noun}`;
  status.hidden = !words.length;
  status.firstChild.textContent = found ? `The filter matches ${found.toLocaleString("en")} of ${total}.` : `The filter matches none of ${total}.`;
}

function setFilter(section, text) {
  section.querySelector("input[type=search]").value = text;
  filter(section);
}

function showWholeList(list) {
  delete list.dataset.limit;
  list.closest("section").dispatchEvent(new Event("input"));
}

for (const list of all(".entries")) {
  list.append(element("button", { type: "button", className: "more", onclick: () => showWholeList(list) }));
}

for (const section of all(".filtered")) {
  section.addEventListener("input", () => filter(section));
  section.querySelector(".status button").addEventListener("click", () => setFilter(section, ""));
  filter(section);
}

// A link shows its target, whatever filter was set. One from the matrix filters for its own cell.
function reveal(hash, place) {
  const target = document.getElementById(hash.slice(1));
  const section = target?.closest(".filtered");
  if (section) {
    setFilter(section, place ? `@${place}` : "");
    if (target.hidden) showWholeList(target.closest(".entries"));
    const shown = place ? all(".entry:not([hidden])", section) : [];
    for (const entry of section.id === "skips" ? shown : shown.slice(0, 1)) entry.open = true;
  }
  for (let part = target?.closest("details"); part; part = part.parentNode.closest("details")) part.open = true;
}

addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (link) reveal(link.hash, link.dataset.place);
});
addEventListener("popstate", () => document.getElementById(location.hash.slice(1))?.matches(".entry") && reveal(location.hash));
reveal(location.hash);

// A table that is wider than the page says so. One of nights starts at its right end, with the latest.
const widths = new ResizeObserver(boxes => {
  for (const { target: box } of boxes) {
    box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
    if (box.matches(".nights")) box.scrollLeft = box.scrollWidth;
  }
});

function hintAtScrolling(box) {
  const hint = box.matches(".nights") ? "← Scroll the table for earlier nights" : "Scroll the table for more columns →";
  box.before(element("p", { className: "quiet hint", hidden: true }, hint));
  widths.observe(box);
}

all(".scroll").forEach(hintAtScrolling);

for (const button of all(".copy")) {
  let reset;
  button.addEventListener("click", () => {
    // The clipboard API is missing on a CI server's plain http.
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    clearTimeout(reset);
    reset = setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  });
}

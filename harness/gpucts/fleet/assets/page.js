"use strict";
// Filters, links and copy buttons. Without any script, the page still shows every failure.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function filter(section) {
  const words = section.querySelector("input").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const entry of all(".entry", section)) {
    const places = entry.dataset.place.toLowerCase().split(" ");
    const text = `${entry.dataset.place} ${entry.textContent}`.toLowerCase();
    // "@device/subsystem", as set by the matrix, must match whole: cuda-1 is not cuda-10.
    entry.hidden = !words.every(word => (word[0] === "@" ? places.includes(word.slice(1)) : text.includes(word)));
  }
  for (const group of all(".group", section)) {
    group.hidden = !group.querySelector(".entry:not([hidden])");
    group.open ||= words.length > 0;
  }
}

for (const section of all(".filtered")) section.querySelector("input").addEventListener("input", () => filter(section));

// A link shows its target, whatever filter was set. One from the matrix filters for its own cell.
function reveal(hash, place) {
  const target = document.getElementById(hash.slice(1));
  const section = target?.closest(".filtered");
  if (section) {
    section.querySelector("input").value = place ? `@${place}` : "";
    filter(section);
    if (place) section.querySelector(".entry:not([hidden])")?.setAttribute("open", "");
  }
  for (let part = target?.closest("details"); part; part = part.parentNode.closest("details")) part.open = true;
}

for (const link of all("a[href^='#']")) link.addEventListener("click", () => reveal(link.hash, link.dataset.place));
addEventListener("popstate", () => document.getElementById(location.hash.slice(1))?.matches(".entry") && reveal(location.hash));
reveal(location.hash);

for (const button of all(".copy")) {
  button.addEventListener("click", () => {
    // The clipboard API is missing on a CI server's plain http.
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
}

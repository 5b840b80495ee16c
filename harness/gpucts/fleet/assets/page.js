"use strict";
// Conveniences only: the page is complete without this script.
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

for (const link of all("#matrix a")) {
  link.addEventListener("click", () => {
    const target = document.getElementById(link.getAttribute("href").slice(1));
    if (target.matches("details")) {
      target.open = true;
    } else {
      target.querySelector("input").value = `@${link.dataset.place}`;
      filter(target);
      target.querySelector(".entry:not([hidden])").open = true;
    }
  });
}

for (const button of all(".copy")) {
  button.addEventListener("click", () => {
    // The clipboard API is missing on a CI server's plain http.
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
}

const tip = document.getElementById("tip");
const meanings = new Map(all(".key").map(key => [key.dataset.colour, key.dataset.meaning]));
const pixel = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
const brief = number => (number >= 1e4 ? number.toExponential() : number);

for (const image of all(".map image")) {
  image.addEventListener("mouseleave", () => (tip.hidden = true));
  image.addEventListener("mousemove", event => {
    const axes = JSON.parse(image.parentNode.dataset.axes);
    const box = image.getBoundingClientRect();
    const shares = [(event.clientX - box.left) / box.width, (box.bottom - event.clientY) / box.height];
    const sizes = axes.map(([, edges]) => edges.length - 1);
    const cell = sizes.map((size, n) => Math.max(0, Math.min(size - 1, Math.floor(shares[n] * size))));
    pixel.drawImage(image, -cell[0], cell[1] + 1 - sizes[1]);
    const colour = [...pixel.getImageData(0, 0, 1, 1).data.slice(0, 3)].map(part => part.toString(16).padStart(2, "0"));
    const ranges = axes.map(([label, edges], n) => `${brief(edges[cell[n]])} ≤ ${label} < ${brief(edges[cell[n] + 1])}`);
    tip.textContent = [...ranges, meanings.get(`#${colour.join("")}`)].join("\n");
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  });
}

// The read-out of an error map, by mouse, touch and keyboard. pictures.py says how the sizes are stored.
const tip = document.getElementById("tip");
const meanings = new Map(all(".key").map(key => [key.dataset.colour, key.dataset.meaning]));
const levels = new Set(all(".key.level").map(key => key.dataset.meaning));
const pixel = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
const brief = number => (Math.abs(number) >= 1e4 ? number.toExponential() : number);
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };
let shownCursor;

function errorInWords(level) {
  if (level <= 100) return `error: ${level}% of the tolerance`;
  return `error: about ${brief(Number((10 ** ((level - 101) / 12)).toPrecision(2)))} times the tolerance`;
}

function hideReadOut() {
  tip.hidden = true;
  shownCursor?.removeAttribute("width");
  shownCursor = undefined;
}

// A finger never leaves the map, so the read-out also ends with a tap elsewhere, or once its cell is off the screen.
addEventListener("pointerdown", event => event.target.closest(".map") || hideReadOut());
addEventListener("keydown", event => event.key === "Escape" && hideReadOut());
addEventListener("hashchange", hideReadOut);
addEventListener("resize", hideReadOut);
addEventListener("scroll", () => {
  const box = shownCursor?.getBoundingClientRect();
  const top = Math.max(0, document.querySelector("header").getBoundingClientRect().bottom);
  if (box && (box.bottom < top || box.top > innerHeight)) hideReadOut();
});

for (const map of all(".map")) {
  const [image, cursor] = [map.querySelector("image"), map.querySelector(".cursor")];
  const axes = JSON.parse(map.dataset.axes);
  const counts = axes.map(([, edges]) => edges.length - 1);
  const sizes = Object.assign(new Image(), { src: map.dataset.sizes });
  let cell = map.dataset.worst.split(",").map(Number);

  function colourIn(picture) {
    pixel.drawImage(picture, -cell[0], cell[1] + 1 - counts[1]);
    return [...pixel.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  }

  function show(wanted) {
    if (shownCursor !== cursor) hideReadOut();
    shownCursor = cursor;
    cell = wanted.map((at, n) => Math.max(0, Math.min(counts[n] - 1, Math.floor(at))));
    const [width, height] = counts.map(count => 200 / count);
    const frame = { x: cell[0] * width, y: 200 - (cell[1] + 1) * height, width, height };
    for (const [name, value] of Object.entries(frame)) cursor.setAttribute(name, value);
    const lines = axes.map(([label, edges], n) => `${brief(edges[cell[n]])} ≤ ${label} < ${brief(edges[cell[n] + 1])}`);
    const meaning = meanings.get(`#${colourIn(image).map(part => part.toString(16).padStart(2, "0")).join("")}`);
    const [level] = colourIn(sizes);
    if (level < 255) lines.push(errorInWords(level));
    if (!levels.has(meaning)) lines.push(meaning);
    Object.assign(tip, { textContent: lines.join("\n"), hidden: false });
    const box = cursor.getBoundingClientRect();
    tip.style.left = `${scrollX + Math.max(0, Math.min(box.right + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${scrollY + Math.min(box.bottom + 14, innerHeight - tip.offsetHeight)}px`;
  }

  function point(event) {
    const box = image.getBoundingClientRect();
    show([(counts[0] * (event.clientX - box.left)) / box.width, (counts[1] * (box.bottom - event.clientY)) / box.height]);
  }

  for (const kind of ["pointermove", "pointerdown"]) image.addEventListener(kind, point);
  image.addEventListener("pointerleave", event => event.pointerType === "mouse" && hideReadOut());
  map.addEventListener("focus", () => show(cell));
  map.addEventListener("blur", hideReadOut);
  map.addEventListener("keydown", event => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    show(cell.map((at, n) => at + ARROWS[event.key][n]));
  });
}

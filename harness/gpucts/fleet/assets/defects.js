// Filters the known defects by state, impact and use. The ranking comes from defect_list.py.
function setUpDefects(section) {
  const [list, excused, status] = ["#ranked", "#excused", ".status"].map(part => section.querySelector(part));
  const [text, ...boxes] = all("input", section);
  const ranked = all(".defect", list);
  const chosen = name => boxes.filter(box => box.name === name && box.checked).map(box => box.value);
  const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
  // A need such as "float16 or bfloat16" is met by any one of its words.
  const needsOf = entry => entry.dataset.needs.split(",").filter(Boolean);
  const missing = (entry, uses) => needsOf(entry).filter(need => !need.split(" or ").some(word => uses.includes(word)));

  function refresh() {
    const [words, uses] = [wordsOf(text.value), chosen("uses")];
    const lacks = new Map(ranked.map(entry => [entry, uses.length ? missing(entry, uses) : []]));
    const canHit = entry => !lacks.get(entry).length;
    const concerned = ranked.filter(entry => matches(entry, words) && (canHit(entry) || lacks.get(entry).length < needsOf(entry).length));
    const choices = { state: chosen("state"), impact: chosen("impact") };
    const passes = (entry, name) => !choices[name].length || choices[name].includes(entry.dataset[name]);
    const wanted = concerned.filter(entry => passes(entry, "state") && passes(entry, "impact"));
    const [hitting, near] = [wanted.filter(canHit), wanted.filter(entry => !canHit(entry))];
    if (uses.length) hitting.sort((one, other) => one.dataset.placeIfMet - other.dataset.placeIfMet);

    list.prepend(...hitting, ...near);
    filterList(list, entry => wanted.includes(entry));
    for (const [entry, needs] of lacks) entry.querySelector(".also").textContent = needs.length ? `if it also uses ${needs.join(" + ")}` : "";
    for (const { name, value, parentNode: label } of boxes.filter(box => box.name in choices)) {
      const counted = concerned.filter(entry => canHit(entry) && passes(entry, name === "state" ? "impact" : "state"));
      label.querySelector("i").textContent = counted.filter(entry => entry.dataset[name] === value).length;
    }
    const narrowed = uses.length || choices.impact.length;
    const others = excused ? filterList(excused.querySelector(".entries"), entry => !narrowed && matches(entry, words)) : 0;
    if (excused) excused.hidden = !others;

    const sentences = [`The filters match ${wanted.length || "none"} of ${plural(ranked.length, "known defect")}${others ? `, and ${plural(others, "other case")}` : ""}.`];
    if (uses.length) {
      sentences[0] = `${plural(hitting.length, "known defect")} can hit a program that uses ${uses.join(", ")}.`;
      if (near.length) sentences.push(`After them: ${near.length} more, if it also uses something else.`);
    }
    const unshown = concerned.filter(entry => canHit(entry) && passes(entry, "impact") && !passes(entry, "state"));
    const untried = unshown.filter(entry => entry.dataset.state === "NOT_TRIED").length;
    if (!wanted.length && unshown.length) sentences.push(`Tick more under "Show" for ${plural(unshown.length, "other")}.`);
    else if (untried) sentences.push(`${untried} more ${untried === 1 ? "was" : "were"} not tried.`);
    status.firstChild.textContent = sentences.join(" ");
    status.hidden = !words.length && boxes.every(box => box.checked === box.defaultChecked);
  }

  // `ticks` names the one box to tick in a row. Every other filter goes back to its default.
  function choose(words, ticks = {}) {
    text.value = words;
    for (const box of boxes) box.checked = ticks[box.name] === undefined ? box.defaultChecked : ticks[box.name] === box.value;
    refresh();
  }

  section.addEventListener("input", refresh);
  status.querySelector("button").addEventListener("click", () => choose(""));
  addEventListener("click", event => {
    const link = event.target.closest("main a[href='#defects']");
    if (link) choose(link.dataset.place ? `@${link.dataset.place}` : "", link.dataset);
  });
  const linked = ranked.find(entry => `#${entry.id}` === location.hash);
  choose(linked?.id ?? "", { state: linked?.dataset.state });
}

all("#defects").forEach(setUpDefects);

// Fetch the page again, and swap in the parts that changed. A slow page is asked for less often.
const main = document.querySelector("main[data-live]");
const light = document.querySelector(".live");
let known = main && [...main.children].map((part) => part.outerHTML);

// After Back, a browser may bring the form back as it was left. It has to show the address's filter instead.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) form.reset();
});

// The reader may be filling the form in, so it stays, and only gains the choices that are new.
function addOptions(form, fresh) {
  for (const menu of fresh.querySelectorAll("select")) {
    const kept = form.elements[menu.name];
    const values = [...kept.options].map((option) => option.value);
    kept.append(...[...menu.options].filter((option) => !values.includes(option.value)));
  }
}

// Find the element of the fresh part that takes the place of one in the old part.
function counterpart(element, old, fresh) {
  const alike = (part) =>
    [...part.querySelectorAll(element.localName)].filter(
      (other) => other.getAttribute("href") === element.getAttribute("href"),
    );
  return alike(fresh)[alike(old).indexOf(element)];
}

// Replace a part, but keep its open folds, how far its tables are scrolled, and the focus.
function swap(old, fresh) {
  if (old.matches("form") && fresh.matches("form")) return addOptions(old, fresh);
  const folds = [...old.querySelectorAll("details")].map((fold) => fold.open);
  const offsets = [...old.querySelectorAll(".table")].map((table) => table.scrollLeft);
  const focused = old.contains(document.activeElement) ? counterpart(document.activeElement, old, fresh) : null;
  fresh.querySelectorAll("details").forEach((fold, place) => (fold.open = folds[place] ?? fold.open));
  old.replaceWith(fresh);
  fresh.querySelectorAll(".table").forEach((table, place) => (table.scrollLeft = offsets[place] ?? 0));
  focused?.focus({ preventScroll: true });
}

async function refresh() {
  const started = performance.now();
  try {
    if (document.hidden) return;
    const text = await (await fetch(location.href)).text();
    if (!getSelection().isCollapsed) return;
    const body = text.slice(text.indexOf("<main"));
    const parts = [...new DOMParser().parseFromString(body, "text/html").querySelector("main").children];
    const fresh = parts.map((part) => part.outerHTML);
    const old = [...main.children];
    parts.forEach((part, place) => {
      if (place >= old.length) main.append(part);
      else if (fresh[place] !== known[place]) swap(old[place], part);
    });
    old.slice(parts.length).forEach((part) => part.remove());
    known = fresh;
    light.textContent = "live";
    light.classList.remove("lost");
  } catch {
    light.textContent = "not connected";
    light.classList.add("lost");
  } finally {
    setTimeout(refresh, Math.max(2000, 10 * (performance.now() - started)));
  }
}

if (main) setTimeout(refresh, 2000);

// Fetch the page again, and swap in the parts that changed. A slow page is asked for less often.
const main = document.querySelector("main[data-live]");
const light = document.querySelector(".live");
let known = main && [...main.children].map((part) => part.outerHTML);

function swap(old, part) {
  for (const selector of ["details", ".table"]) {
    const kept = old.querySelectorAll(selector);
    part.querySelectorAll(selector).forEach((each, place) => {
      if (!kept[place]) return;
      const left = kept[place].scrollLeft;
      each.toggleAttribute("open", kept[place].hasAttribute("open"));
      queueMicrotask(() => (each.scrollLeft = left));
    });
  }
  old.replaceWith(part);
}

async function refresh() {
  const started = performance.now();
  try {
    if (document.hidden || main.querySelector("form:focus-within") || !getSelection().isCollapsed) return;
    const text = await (await fetch(location.href)).text();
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

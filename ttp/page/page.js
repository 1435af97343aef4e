const REFRESH_MS = 2000;
const element = (id) => document.getElementById(id);
let spans = null;

function showRank() {
  const [finder, grid] = [element("finder"), element("grid")];
  if (!finder) return;
  const rank = finder.valueAsNumber, columns = grid.viewBox.baseVal.width;
  const known = Number.isInteger(rank) && rank >= 0 && rank < Number(grid.dataset.size);
  element("cursor").setAttribute("visibility", known ? "visible" : "hidden");
  element("found").value = "";
  if (!known) return;
  spans ??= JSON.parse(element("spans").textContent);
  const [, state, node, remark] = spans.findLast(([first]) => first <= rank);
  element("found").value = state + (node && `, on ${node}`) + (remark && `; ${remark}`);
  element("cursor").setAttribute("cx", (rank % columns) + 0.5);
  element("cursor").setAttribute("cy", Math.floor(rank / columns) + 0.5);
}

function onPointer(event) {
  const grid = event.target.closest("#grid");
  if (!grid) return;
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(grid.getScreenCTM().inverse());
  const rank = Math.floor(y) * grid.viewBox.baseVal.width + Math.floor(x);
  if (rank >= 0 && rank < Number(grid.dataset.size)) {
    element("finder").value = rank;
    showRank();
  }
}

// What the reader has opened, scrolled or typed stays as it is.
function replaceMain(fresh) {
  const typing = document.activeElement === element("finder");
  const kept = [element("finder"), ...document.querySelectorAll("details")].filter(Boolean);
  const scrolled = [...document.querySelectorAll("pre")].map((pre) => [pre, pre.scrollLeft, pre.scrollTop]);
  for (const old of kept) fresh.querySelector(`#${old.id}`)?.replaceWith(old);
  document.querySelector("main").replaceWith(fresh);
  for (const [pre, left, top] of scrolled) pre.scrollTo(left, top);
  if (typing) element("finder")?.focus({ preventScroll: true });
  spans = null;
  showRank();
}

async function refresh() {
  try {
    if (!document.hidden && getSelection().isCollapsed) {
      const response = await fetch(location.pathname, { signal: AbortSignal.timeout(10 * REFRESH_MS) });
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
      element("offline").hidden = Boolean(fresh);
      if (fresh) replaceMain(document.adoptNode(fresh));
    }
  } catch {
    element("offline").hidden = false;
  }
  setTimeout(refresh, REFRESH_MS);
}

addEventListener("input", showRank);
document.body.addEventListener("pointermove", onPointer);
addEventListener("click", (event) => {
  const link = event.target.closest(".mark");
  if (link) element(link.getAttribute("href").slice(1))?.setAttribute("open", "");
});
if ("live" in document.body.dataset) setTimeout(refresh, REFRESH_MS);

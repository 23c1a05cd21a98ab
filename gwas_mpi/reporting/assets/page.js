"use strict";
// Shows one article at a time, as the address says; sorts tables; and gives figures their tips and buttons.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const tip = document.getElementById("tip");
const traitLinks = all("#traits a");
const order = new Intl.Collator("en", { numeric: true });

async function unpack(article) {
  const packed = article.querySelector("script");
  if (packed) {
    const bytes = Uint8Array.from(atob(packed.textContent), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    article.innerHTML = await new Response(stream).text();
  }
  all("figure", article).forEach(enliven);
  all("table.sortable", article).forEach(makeSortable);
}

async function show() {
  const address = location.hash, wanted = address.slice(1), start = traitLinks.length === 1 ? "t0" : "overview";
  const article = all("article").find((one) => one.id === wanted.split("-")[0]) ?? document.getElementById(start);
  await (article.ready ??= unpack(article));
  if (address !== location.hash) return;
  const moved = !article.classList.contains("current"), regions = all(".region", article);
  const region = regions.find((one) => one.id === wanted), shown = region ?? regions[0];
  all("article").forEach((one) => one.classList.toggle("current", one === article));
  all("nav a").forEach((link) => link.classList.toggle("current", link.hash === `#${article.id}`));
  regions.forEach((one) => one.classList.toggle("shown", one === shown));
  all(".tabs a", article).forEach((link) => link.classList.toggle("current", link.hash === `#${shown.id}`));
  tip.hidden = true;
  if (region) region.closest("section").scrollIntoView({ block: "nearest" });
  else if (moved) scrollTo(0, 0);
}

function makeSortable(table) {
  const headings = all("th", table), body = table.tBodies[0];
  headings.forEach((heading, column) => {
    heading.tabIndex = 0;
    heading.onkeydown = (event) => event.key === "Enter" && heading.click();
    heading.onclick = () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const rows = [...body.rows].map((row) => {
        const cell = row.cells[column], number = cell.dataset.v;
        return { row, number, text: cell.textContent.replaceAll(",", "") };
      });
      const compare = (a, b) => (a.number === undefined ? order.compare(a.text, b.text) : a.number - b.number);
      rows.sort((a, b) => (a.number === "") - (b.number === "") || sign * compare(a, b));
      body.append(...rows.map(({ row }) => row));
    };
  });
}

function enliven(figure) {
  const svg = figure.querySelector("svg"), tips = JSON.parse(figure.dataset.tips);
  const nearest = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = (one) => Math.hypot(one[0] - x, one[1] - y);
    return tips.filter((one) => distance(one) < 12).sort((a, b) => distance(a) - distance(b))[0] ?? [];
  };
  svg.onmousemove = (event) => {
    const [, , text, plot] = nearest(event);
    tip.hidden = !text;
    tip.textContent = text;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
    figure.style.cursor = plot ? "pointer" : "";
  };
  svg.onmouseleave = () => (tip.hidden = true);
  svg.onclick = (event) => {
    const plot = nearest(event)[3];
    if (plot) go(`#${figure.closest("article").id}-locus-${plot}`);
  };
  const buttons = Object.assign(document.createElement("div"), { className: "save" });
  for (const kind of ["svg", "png"]) {
    const onclick = () => save(svg, figure.dataset.name, kind);
    buttons.append(Object.assign(document.createElement("button"), { textContent: kind.toUpperCase(), onclick }));
  }
  figure.append(buttons);
}

async function save(svg, name, kind) {
  let href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  if (kind === "png") {
    const image = Object.assign(new Image(), { src: href });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: 3 * image.width, height: 3 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  Object.assign(document.createElement("a"), { href, download: `${name}.${kind}` }).click();
}

function go(address) {
  if (address === location.hash) show();
  else location.hash = address;
}

document.addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && show());
document.getElementById("find")?.addEventListener("input", (event) => {
  const text = event.target.value.toLowerCase(), matches = (name) => name.textContent.toLowerCase().includes(text);
  traitLinks.forEach((link) => (link.hidden = !matches(link.firstChild)));
  all("#summary tbody tr").forEach((row) => (row.hidden = !matches(row.cells[0])));
});
addEventListener("hashchange", show);
document.body.classList.add("scripted");
show();

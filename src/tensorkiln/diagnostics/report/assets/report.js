// The page: one kernel is chosen, and the graph, the charts, the table and the panel all show it.

const PALETTE = ["#4a86c5", "#45a583", "#9a6fc0", "#d9a62e", "#cf5f8b", "#8a9a3b", "#7f8a94"];
const MOST_CAPTIONS = 400;
const FIRST_ROWS = 200; // as in the style sheet

const profile = JSON.parse(byId("data").textContent);
const { kernels } = profile;
const rows = [...byId("kernels").tBodies[0].rows];
const boxes = [];
let chosen = null;
let sorted = kernels;

const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });
const stepOf = (element) => kernels[element.closest("[data-step]")?.dataset.step];

function prepareKernels() {
  let elapsed = 0;
  for (const kernel of kernels) {
    kernel.start = elapsed;
    kernel.end = elapsed += kernel.seconds;
    kernel.nodes = kernel.covers.flat().join(" ");
    kernel.readers = [];
  }
  for (const { step, sources } of kernels) {
    for (const source of sources) kernels[source].readers.push(step);
  }
  for (const box of byId("graph").querySelectorAll(".kernel")) boxes[box.dataset.step] = box;
}

// The kinds that take longest get the first colours. Rare ones share the last.
function colourKinds() {
  const groups = [...Map.groupBy(kernels, (kernel) => kernel.kind).values()];
  const shareOf = (group) => sum(group.map((kernel) => kernel.share_of_time));
  groups.sort((a, b) => shareOf(b) - shareOf(a)).forEach((group, rank) => {
    const colour = PALETTE[Math.min(rank, PALETTE.length - 1)];
    for (const kernel of group) kernel.colour = colour;
    byId("kinds").append(html("li", {}, swatch(colour), `${group[0].kind} ${percent(shareOf(group))}`));
  });
}

// When zoomed out, a box shows only a short caption, as large as fits.
function addCaption(box, lines) {
  const { width, height } = viewport.boxes.get(box);
  const longest = most(lines.map((line) => line.length));
  const size = Math.min((1.45 * width) / longest, height / (1.3 * lines.length), 34);
  const top = height / 2 + size * (0.95 - 0.575 * lines.length);
  const line = (words, number) => svg("tspan", { x: width / 2, y: top + 1.15 * size * number }, words);
  box.append(svg("text", { class: "caption", "font-size": size }, lines.map(line)));
}

function addCaptions() {
  for (const { step, kind, calls, seconds } of kernels) {
    addCaption(boxes[step], [kind, calls ? duration(seconds) : "not run"]);
  }
  for (const port of byId("graph").querySelectorAll(".port")) {
    addCaption(port, [port.querySelector("tspan").textContent]);
  }
}

// The chosen kernel

function choose(kernel, { reveal = true } = {}) {
  if (!kernel) return;
  chosen = kernel;
  highlight();
  byId("details").replaceChildren(...describe(kernel).flat());
  if (reveal) viewport.reveal(boxes[kernel.step]);
}

function highlight() {
  const all = (selector) => document.querySelectorAll(selector);
  for (const element of all(".chosen")) element.classList.remove("chosen");
  for (const element of all(`[data-step="${chosen?.step}"]`)) element.classList.add("chosen");
}

function describe(kernel) {
  const part = (heading, ...content) => [html("h3", {}, heading), ...content];
  const link = (step) => html("button", { class: "link", "data-step": step }, `${step} ${kernels[step].kind}`);
  const links = (heading, steps) => (steps.length ? part(heading, html("p", {}, steps.map(link))) : []);
  const reason = kernel.unfused.replace(/^./, (letter) => letter.toUpperCase());
  return [
    html("h2", {}, swatch(kernel.colour), `Step ${kernel.step}: ${kernel.kind}`),
    kernel.calls ? speedOf(kernel) : html("p", {}, "It did not run with these inputs."),
    part("Gives", html("code", {}, kernel.results)),
    part("Covers", listNodes(kernel.covers)),
    reason ? part("Why it is not fused further", html("p", {}, `${reason}.`)) : [],
    links("Reads", kernel.sources),
    links("Is read by", kernel.readers),
  ];
}

// Exporters name nodes by their paths, so the common prefix is shown only once.
// A traced node has no name, but a source line, which is shown once for consecutive nodes.
function listNodes(covers) {
  let folder = covers[0]?.[1].replace(/[^/]*$/, "") ?? "";
  while (!covers.every(([, name]) => name.startsWith(folder))) folder = folder.replace(/[^/]*\/$/, "");
  const item = (operator, words) => html("li", {}, operator, " ", html("span", {}, words));
  const items = covers.flatMap(([operator, name, source], number) => {
    const isNewLine = !name && source && source !== covers[number - 1]?.[2];
    return [...(isNewLine ? [item("", source)] : []), item(operator, name.slice(folder.length))];
  });
  return html("ul", {}, folder ? item("", `in ${folder}`) : [], items);
}

function speedOf(kernel) {
  const peak = kernel.bound === "compute" ? `${kernel.dtype} arithmetic` : "bandwidth";
  const facts = [
    ["Time", `${duration(kernel.seconds)}, ${percent(kernel.share_of_time)} of all`],
    kernel.calls > 1 && ["Calls", `${kernel.calls} of ${duration(kernel.seconds / kernel.calls)}`],
    kernel.native && ["Arithmetic", `${amount(kernel.operations)}, ${figure(kernel.gflops)} GFLOP/s`],
    ["Memory", `${bytes(kernel.nbytes)}, ${figure(kernel.gbps)} GB/s`],
    kernel.native && ["Of peak", `${percent(kernel.share_of_peak)} of ${peak}`],
  ];
  const entry = ([term, value]) => [html("dt", {}, term), html("dd", {}, value)];
  const level = html("div", { style: `width: ${100 * kernel.share_of_peak}%` });
  return [html("dl", {}, facts.filter(Boolean).flatMap(entry)), html("div", { class: "meter" }, level)];
}

// The table

function sortBy(heading) {
  const key = heading.dataset.key;
  const startsLow = ["step", "kind", "nodes"].includes(key);
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : startsLow;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const order = (a, b) => (a[key] > b[key]) - (a[key] < b[key]);
  sorted = kernels.toSorted(ascending ? order : (a, b) => order(b, a));
  showRows();
}

function showRows() {
  const listed = sorted.filter((kernel) => !kernel.isFilteredOut);
  const body = html("tbody", {}, listed.map((kernel) => rows[kernel.step]));
  byId("kernels").tBodies[0].replaceWith(body);
  byId("more").hidden = listed.length <= FIRST_ROWS || byId("kernels").matches(".whole");
  byId("more").textContent = `Show all ${listed.length}`;
  highlight();
}

function filterBy(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const found = kernels.filter((kernel) => {
    const content = `${kernel.kind} ${kernel.nodes}`.toLowerCase();
    const matches = words.every((word) => content.includes(word));
    kernel.isFilteredOut = !matches;
    boxes[kernel.step].classList.toggle("unmatched", !matches);
    return matches;
  });
  const seconds = duration(sum(found.map((kernel) => kernel.seconds)));
  const share = percent(sum(found.map((kernel) => kernel.share_of_time)));
  byId("matches").textContent = words.length ? `${found.length} match: ${seconds}, ${share}` : "";
  showRows();
}

function setUpTable() {
  const largest = most(kernels.map((kernel) => kernel.share_of_time)) || 1;
  for (const { step, colour, share_of_time } of kernels) {
    rows[step].cells[1].prepend(swatch(colour));
    rows[step].style.setProperty("--share", `${(100 * share_of_time) / largest}%`);
  }
  for (const heading of byId("kernels").tHead.rows[0].cells) heading.onclick = () => sortBy(heading);
  byId("filter").oninput = (event) => filterBy(event.target.value);
  byId("more").onclick = () => {
    byId("kernels").classList.add("whole");
    showRows();
  };
  sortBy(document.querySelector("th[data-key=seconds]"));
}

// Start-up

function setUpGraph() {
  if (kernels.length <= MOST_CAPTIONS) addCaptions();
  byId("zoom-in").onclick = () => viewport.zoom(1.6);
  byId("zoom-out").onclick = () => viewport.zoom(1 / 1.6);
  byId("zoom-fit").onclick = () => viewport.fit();
  byId("graph").onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    if (!move || !chosen) return;
    event.preventDefault();
    choose(kernels[chosen.step + move]);
  };
}

function setUpCharts() {
  const charts = Object.entries({ timeline: drawTimeline, roofline: drawRoofline, arena: drawArena });
  for (const [id] of charts) byId(id).onclick = (event) => choose(stepOf(event.target));
  window.onresize = () => {
    const contents = charts.map(([id, draw]) => draw(byId(id).getBoundingClientRect(), profile));
    charts.forEach(([id], number) => byId(id).replaceChildren(...contents[number]));
    highlight();
  };
  window.onresize();
}

const viewport = new Viewport(byId("graph"), (element, isDistant) =>
  choose(stepOf(element), { reveal: isDistant }),
);
prepareKernels();
colourKinds();
setUpTable();
setUpGraph();
setUpCharts();
byId("details").onclick = (event) => choose(stepOf(event.target));
byId("kernels").onclick = (event) => {
  if (!stepOf(event.target)) return;
  choose(stepOf(event.target));
  byId("graph-card").scrollIntoView({ behavior: "smooth", block: "nearest" });
};
choose(kernels.toSorted((a, b) => b.seconds - a.seconds)[0], { reveal: false });

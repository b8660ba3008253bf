// The timeline, the roofline and the arena. Each draw function returns SVG elements for a given size.

const MARGIN = { left: 62, right: 14, top: 12, bottom: 38 };
const NARROWEST_STAIR = 3; // pixels; narrower steps of the live-bytes line merge into their maximum

function linear(from, to, start, end) {
  return (value) => start + ((value - from) / (to - from || 1)) * (end - start);
}

function evenTicks(end, base) {
  const magnitude = base ** Math.floor(Math.log(end / 3) / Math.log(base));
  const step = [1, 2, 5].map((n) => n * magnitude).find((it) => end / it <= 7);
  return Array.from({ length: Math.floor(end / step) + 1 }, (_, n) => n * step);
}

// An axis has `ticks`, a `label` formatter, and `place`, which maps a value to pixels.
function evenAxis(end, base, label, start, stop) {
  return { ticks: evenTicks(end, base), label, place: linear(0, end, start, stop) };
}

function logarithmicAxis(values, start, stop) {
  const [low, high] = [Math.log10(least(values)) - 0.25, Math.log10(most(values)) + 0.25];
  const ticks = [];
  for (let power = Math.ceil(low); power <= high; power++) ticks.push(10 ** power);
  const place = (value) => linear(low, high, start, stop)(Math.log10(value));
  return { ticks, label: figure, place, low: 10 ** low, high: 10 ** high };
}

function plotArea({ width, height }) {
  const { left, top } = MARGIN;
  return { left, top, right: width - MARGIN.right, bottom: height - MARGIN.bottom };
}

function grid({ left, right, top, bottom }, across, up, caption) {
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  return svg(
    "g",
    {},
    across.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${across.place(tick)} ${top}V${bottom}` }),
      text(across.place(tick), bottom + 15, "middle", across.label(tick)),
    ]),
    up.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left} ${up.place(tick)}H${right}` }),
      text(left - 7, up.place(tick) + 4, "end", up.label(tick)),
    ]),
    text((left + right) / 2, bottom + 33, "middle", caption),
  );
}

function mark(tag, kernel, attributes, note = duration(kernel.seconds)) {
  const common = { class: "mark", "data-step": kernel.step, fill: kernel.colour };
  const tooltip = svg("title", {}, `${kernel.step} ${kernel.kind}: ${note}`);
  return svg(tag, { ...common, ...attributes }, tooltip);
}

function drawTimeline({ width, height }, { kernels }) {
  const place = linear(0, kernels.at(-1)?.end, 0, width);
  const spans = kernels.filter((kernel) => kernel.calls).map((kernel) => {
    const length = place(kernel.seconds);
    const drawn = length > 3 ? length - 1 : length;
    return mark("rect", kernel, { x: place(kernel.start), y: 1, width: drawn, height: height - 2 });
  });
  return [svg("g", {}, spans)];
}

function drawRoofline(size, { kernels, peaks }) {
  const area = plotArea(size);
  const dots = kernels.filter((it) => it.gflops && it.nbytes).sort((a, b) => b.seconds - a.seconds);
  const intensity = (kernel) => kernel.operations / kernel.nbytes;
  const top = most(Object.values(peaks.gflops));
  const ridges = [top / peaks.cache_gbps / 2, (4 * top) / peaks.memory_gbps];
  const across = logarithmicAxis([...dots.map(intensity), ...ridges], area.left, area.right);
  const speeds = [...dots.map((it) => it.gflops), top / 30, top];
  const up = logarithmicAxis(speeds, area.bottom, area.top);
  const point = (x, y) => `${across.place(x)} ${up.place(y)}`;

  const slope = (name, gbps, style) => {
    const start = Math.max(across.low, up.low / gbps);
    const path = `M${point(start, start * gbps)}L${point(top / gbps, top)}`;
    const rise = up.place(10) - up.place(1);
    const angle = (Math.atan2(rise, across.place(10) - across.place(1)) * 180) / Math.PI;
    const transform = `translate(${point(start, start * gbps)}) rotate(${angle})`;
    const label = svg("text", { transform, x: 10, y: -5 }, `${name} ${figure(gbps)} GB/s`);
    return [svg("path", { class: style, d: path }), label];
  };
  const ceiling = ([dtype, gflops]) => {
    const path = `M${point(gflops / peaks.cache_gbps, gflops)}H${area.right}`;
    const end = { x: across.place(top / peaks.memory_gbps), y: up.place(gflops) - 5 };
    return [svg("path", { class: "roof", d: path }), svg("text", end, `${dtype} ${figure(gflops)}`)];
  };
  const dot = (kernel) => {
    const r = 2 + 8 * Math.sqrt(kernel.seconds / dots[0].seconds);
    const place = { cx: across.place(intensity(kernel)), cy: up.place(kernel.gflops), r };
    return mark("circle", kernel, place, `${figure(kernel.gflops)} GFLOP/s`);
  };
  const upright = `translate(16 ${(area.top + area.bottom) / 2}) rotate(-90)`;
  return [
    grid(area, across, up, "operations for each byte"),
    svg("text", { transform: upright, "text-anchor": "middle" }, "GFLOP/s"),
    ...slope("memory", peaks.memory_gbps, "roof"),
    ...slope("cache", peaks.cache_gbps, "roof lesser"),
    ...Object.entries(peaks.gflops).flatMap(ceiling),
    svg("g", {}, dots.map(dot)),
  ];
}

function drawArena(size, { kernels, arena, arena_bytes }) {
  const area = plotArea(size);
  if (!arena.length) {
    const middle = { x: "50%", y: "50%", "text-anchor": "middle" };
    return [svg("text", middle, "Every result goes straight to an output.")];
  }
  const across = evenAxis(kernels.at(-1).end, 10, duration, area.left, area.right);
  const up = evenAxis(arena_bytes, 2, bytes, area.bottom, area.top);
  const changes = new Array(kernels.length + 1).fill(0);
  const freed = new Map(); // by offset: the step that frees it, and that may reuse it in place
  const blocks = arena.map(({ type, first, last, offset, nbytes }) => {
    changes[first + (freed.get(offset) === first)] += nbytes;
    freed.set(offset, last);
    changes[last + 1] -= nbytes;
    const [x, y] = [across.place(kernels[first].start), up.place(offset + nbytes)];
    const [width, height] = [across.place(kernels[last].end) - x, up.place(offset) - y];
    const inset = (length) => (length > 3 ? length - 1 : length);
    const shape = { x, y, width: inset(width), height: inset(height) };
    return mark("rect", kernels[first], shape, `${type}, ${bytes(nbytes)}, until step ${last}`);
  });
  let [live, highest, drawnTo] = [0, 0, area.left];
  const outline = [];
  for (const { step, end } of kernels) {
    live += changes[step];
    highest = Math.max(highest, live);
    if (across.place(end) - drawnTo < NARROWEST_STAIR && step < kernels.length - 1) continue;
    drawnTo = across.place(end);
    outline.push(`V${up.place(highest)}H${drawnTo}`);
    highest = 0;
  }
  return [
    grid(area, across, up, "time in kernels"),
    svg("g", {}, blocks),
    svg("path", { class: "live", d: `M${area.left} ${area.bottom}${outline.join("")}` }),
  ];
}

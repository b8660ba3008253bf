// Panning and zooming the graph, by changing the SVG's viewBox.

const READABLE_SCALE = 0.55;
const LARGEST_SCALE = 3;
const DRAG_PIXELS = 4;

// A box's bounds in SVG units. Asking the browser would force a layout of the whole graph.
function placeOf(box) {
  const frame = box.querySelector("rect");
  const place = { x: 0, y: 0, width: frame.width.baseVal.value, height: frame.height.baseVal.value };
  for (let group = box; group.tagName === "g"; group = group.parentElement) {
    const [right, down] = group.getAttribute("transform").match(/-?\d+/g).map(Number);
    place.x += right;
    place.y += down;
  }
  return place;
}

class Viewport {
  constructor(frame, onPick) {
    this.frame = frame;
    this.picture = frame.firstElementChild;
    const { width, height } = this.picture.viewBox.baseVal;
    this.whole = { width, height };
    this.boxes = new Map([...frame.querySelectorAll(".kernel, .port")].map((it) => [it, placeOf(it)]));
    this.fit();
    new ResizeObserver(() => (this.isFitted ? this.fit() : this.show())).observe(frame);
    frame.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => this.onPress(event, onPick));
  }

  get fittingScale() {
    const { clientWidth, clientHeight } = this.frame;
    return Math.min(clientWidth / this.whole.width, clientHeight / this.whole.height, 1.2);
  }

  fit() {
    this.moveTo(this.whole.width / 2, this.whole.height / 2, this.fittingScale);
    this.isFitted = true;
  }

  moveTo(x, y, scale) {
    Object.assign(this, { x, y, scale, isFitted: false });
    this.show();
  }

  show() {
    const width = this.frame.clientWidth / this.scale;
    const height = this.frame.clientHeight / this.scale;
    const view = [this.x - width / 2, this.y - height / 2, width, height];
    if (view.every(Number.isFinite)) this.picture.setAttribute("viewBox", view.join(" "));
    const isReadable = this.scale >= READABLE_SCALE;
    this.frame.classList.toggle("distant", !isReadable);
    for (const [box, place] of this.boxes) {
      const across = Math.abs(place.x + place.width / 2 - this.x) < (place.width + width) / 2;
      const down = Math.abs(place.y + place.height / 2 - this.y) < (place.height + height) / 2;
      box.classList.toggle("near", isReadable && across && down);
    }
  }

  // Zoom around the point at this offset, in pixels, from the centre.
  zoom(factor, [right, down] = [0, 0]) {
    const scale = Math.max(Math.min(this.scale * factor, LARGEST_SCALE), this.fittingScale / 2);
    const shift = 1 / this.scale - 1 / scale;
    this.moveTo(this.x + right * shift, this.y + down * shift, scale);
  }

  reveal(box) {
    const { x, y, width, height } = this.boxes.get(box);
    const fitting = (0.9 * this.frame.clientHeight) / height;
    const scale = Math.max(Math.min(Math.max(this.scale, 0.9), fitting), READABLE_SCALE);
    this.moveTo(x + width / 2, y + height / 2, scale);
  }

  fromMiddle(clientX, clientY) {
    const { x, y, width, height } = this.frame.getBoundingClientRect();
    return [clientX - x - width / 2, clientY - y - height / 2];
  }

  // Until the graph is clicked, the wheel scrolls the page. A pinch arrives as ctrl+wheel.
  onWheel(event) {
    if (document.activeElement !== this.frame && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const notches = Math.max(-1, Math.min(1, event.deltaY / (event.ctrlKey ? 30 : 100)));
    this.zoom(1.3 ** -notches, this.fromMiddle(event.clientX, event.clientY));
  }

  onPress(press, onPick) {
    if (press.button !== 0) return;
    const { x, y, scale, frame } = this;
    let isDrag = false;
    frame.setPointerCapture(press.pointerId);
    frame.onpointermove = (move) => {
      const [right, down] = [move.clientX - press.clientX, move.clientY - press.clientY];
      isDrag ||= Math.hypot(right, down) > DRAG_PIXELS;
      if (isDrag) this.moveTo(x - right / scale, y - down / scale, this.scale);
    };
    frame.onpointerup = frame.onpointercancel = () => {
      frame.onpointermove = frame.onpointerup = frame.onpointercancel = null;
      if (!isDrag) onPick(press.target, scale < READABLE_SCALE);
    };
  }
}

// From strokes to an image like MNIST's. Its digits were scaled to fit 20 pixels with their proportions kept,
// and then moved by whole pixels until their centre of mass lay on pixel (14, 14).

export const SIDE = 28;
const BOX = 20;
const CENTRE = 14;
const PEN = 2.6; // the median thickness of MNIST's strokes, whatever the size of the drawing
const REACH = (PEN + 1) / 2; // from a stroke's middle to the centre of a pixel that it just touches

const moved = (strokes, move) => strokes.map((stroke) => stroke.map((point) => move(...point)));

function fitted(strokes) {
  const points = strokes.flat();
  const [left, top] = [0, 1].map((axis) => points.reduce((least, p) => Math.min(least, p[axis]), Infinity));
  const size = points.reduce((most, [x, y]) => Math.max(most, x - left, y - top), 0);
  const scale = size && (BOX - PEN) / size;
  const margin = (SIDE - BOX + PEN - 1) / 2;
  return moved(strokes, (x, y) => [(x - left) * scale + margin, (y - top) * scale + margin]);
}

function distanceToSegment(x, y, [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = Math.max(0, Math.min(1, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy) || 0));
  return Math.hypot(x - x0 - along * dx, y - y0 - along * dy);
}

function pixelsNear(a, b) {
  const first = Math.max(0, Math.ceil(Math.min(a, b) - REACH));
  const last = Math.min(SIDE - 1, Math.floor(Math.max(a, b) + REACH));
  return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
}

function inked(strokes) {
  const image = new Float32Array(SIDE * SIDE);
  const segments = strokes.flatMap((stroke) => stroke.map((end, i) => [stroke[Math.max(0, i - 1)], end]));
  for (const [start, end] of segments) {
    for (const y of pixelsNear(start[1], end[1])) {
      for (const x of pixelsNear(start[0], end[0])) {
        const ink = Math.min(1, REACH - distanceToSegment(x, y, start, end));
        image[y * SIDE + x] = Math.max(image[y * SIDE + x], ink);
      }
    }
  }
  return image;
}

/** `strokes` are lists of [x, y], in any unit. The result has ink as 1 and paper as 0. */
export function imageOf(strokes) {
  const placed = fitted(strokes);
  const image = inked(placed);
  const total = (weight) => image.reduce((sum, ink, pixel) => sum + ink * weight(pixel), 0);
  const mass = total(() => 1);
  const dx = Math.round(CENTRE - total((pixel) => pixel % SIDE) / mass);
  const dy = Math.round(CENTRE - total((pixel) => Math.floor(pixel / SIDE)) / mass);
  return inked(moved(placed, (x, y) => [x + dx, y + dy]));
}

// Sessions per server over time.

const MARGIN = { top: 10, right: 8, bottom: 24, left: 52 };

function shape(kind, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", kind);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return element;
}

// The smallest of 1, 2, 5, 10, 20, … that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= least);
}

// `lines` is a list of { name, hue, points: [[time, value]] }, and `losses` a list of times.
// Points further apart than `maxGap` have an outage between them, which breaks the line.
function drawChart(svg, { lines, losses, from, to, maxGap }) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const [top, bottom] = [MARGIN.top, height - MARGIN.bottom];
  const most = lines.flatMap((line) => line.points).reduce((a, [, b]) => Math.max(a, b), 1);
  const step = roundStep(most / 4);
  const ceiling = (Math.floor(most / step) + 1) * step;
  const x = (time) => left + ((time - from) / (to - from)) * (right - left);
  const y = (value) => bottom - (value / ceiling) * (bottom - top);

  const shapes = [];
  for (let value = 0; value <= ceiling; value += step) {
    shapes.push(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    shapes.push(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)));
  }
  const tick = 1000 * roundStep((to - from) / 1000 / Math.max((right - left) / 110, 2));
  for (let ago = 0; x(to - ago) > left + 20; ago += tick) {
    const place = { x: x(to - ago), y: height - 5, "text-anchor": ago ? "middle" : "end" };
    shapes.push(shape("text", place, ago ? `${ago / 1000} s ago` : "now"));
  }
  for (const time of losses.filter((time) => time >= from)) {
    shapes.push(shape("line", { class: "lost", x1: x(time), x2: x(time), y1: top, y2: bottom }));
  }
  for (const { name, hue, points } of lines) {
    const steps = points.map(([time, value], index) => {
      const joined = index > 0 && time - points[index - 1][0] <= maxGap;
      return `${joined ? "L" : "M"}${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
    });
    const path = shape("path", { d: steps.join(""), style: `--hue: ${hue}` });
    path.append(shape("title", {}, name));
    shapes.push(path);
  }
  svg.replaceChildren(...shapes);
}

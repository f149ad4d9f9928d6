// What the page knows, and how it asks the dashboard for what it lacks.

const MAX_EVENTS = 200;
const CHART_POLL_MS = 1000;

let latest = { read_at: null, period_ms: 0 };
let answeredAt = performance.now();
let outlines = new Map();
let services = [];
let events = [];
// For each service that has a card: { askedAt, lines }, where `lines` maps a name to a list of [time, count].
let charts = new Map();

async function ask(path) {
  return (await fetch(path, { signal: AbortSignal.timeout(5000) })).json();
}

async function pollFleet() {
  let view = await ask(`view?after=${latest.read_at ?? 0}`);
  const outlineOf = ({ service, outline }) => outline ?? outlines.get(service);
  // A dashboard that was restarted with an earlier clock leaves out outlines that this page lacks, so the page then
  // asks for everything.
  const fits = (service) => outlineOf(service)?.servers.length === service.loads.length;
  if (view.read_at < latest.read_at || !view.services.every(fits)) {
    view = await ask("view");
    events = [];
  }
  latest = view;
  answeredAt = performance.now();
  outlines = new Map(view.services.map((service) => [service.service, outlineOf(service)]));
  services = view.services.map(({ service, loads }) => assess(outlines.get(service), loads));
  events = [...events, ...view.events].slice(-MAX_EVENTS);
}

async function pollCharts(names) {
  charts = new Map(names.map((name) => [name, charts.get(name) ?? { askedAt: -Infinity, lines: new Map() }]));
  for (const [name, chart] of charts) {
    if (performance.now() < chart.askedAt + CHART_POLL_MS) continue;
    const after = highest([...chart.lines.values()].map((points) => points.at(-1)[0]));
    const news = await ask(`chart?after=${after}&service=${encodeURIComponent(name)}`);
    for (const line of new Set([...chart.lines.keys(), ...Object.keys(news)])) {
      const points = [...(chart.lines.get(line) ?? []), ...(news[line] ?? [])];
      chart.lines.set(line, points.filter(([at]) => at >= latest.now - latest.span_ms));
      if (chart.lines.get(line).length === 0) chart.lines.delete(line);
    }
    chart.askedAt = performance.now();
  }
}

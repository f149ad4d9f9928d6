// What is wrong with a server or a service. A finding is { mood, label, text }, and `label` is its short form.

const MOODS = ["bad", "warn", "good"];
const NEAR_CAP = 0.9;
// A count is uneven if it is off its share by this fraction, and by this many sessions.
const UNEVEN = { fraction: 0.25, sessions: 5 };
// A server is busy if its sessions carry `times` the traffic of its peers' sessions, and it passes at least `bytes` a
// second.
const BUSY = { times: 3, bytes: 100_000 };

const finding = (mood, label, text) => ({ mood, label, text });
const worstFirst = (items) => items.toSorted((a, b) => MOODS.indexOf(a.mood) - MOODS.indexOf(b.mood));
const moodOf = (findings) => worstFirst(findings)[0]?.mood ?? "good";

function howItWent({ change, connections }) {
  const lastSeen = connections ? `, last seen with ${count(connections, "session")}` : "";
  return `${change === "lost" ? "was lost" : "is gone"}${lastSeen}`;
}

function serverFindings(server, totals) {
  const { connections, share, traffic, max_connections: cap, state, isKept } = server;
  if (state === "down") {
    const { cause, since, draining } = server.down;
    const time = clock(Math.min(since, Date.now()));
    return draining
      ? [finding("warn", "down in a drain", `is drained, and down since ${time}: ${cause}`)]
      : [finding("bad", "DOWN", `is DOWN since ${time}: ${cause}`)];
  }
  if (state !== "up") {
    const left = connections ? `, with ${count(connections, "session")} left` : "";
    return [finding("warn", isKept ? "kept drain" : "draining", `${isKept ? "is kept drained" : "drains"}${left}`)];
  }
  const findings = server.role === "lagging replica" ? [finding("warn", "no reads", "lags, and gets no reads")] : [];
  if (connections !== null && cap !== null && connections >= cap * NEAR_CAP) {
    const label = connections >= cap ? "full" : "nearly full";
    findings.push(finding("warn", label, `is ${label}, at ${number(connections)} of ${number(cap)}`));
  }
  if (share !== null && Math.abs(connections - share) > Math.max(share * UNEVEN.fraction, UNEVEN.sessions)) {
    const text = `has ${count(connections, "session")}, where its share is ${number(share)}`;
    findings.push(finding("warn", connections > share ? "over its share" : "under its share", text));
  }
  // Under balancing by work, a few busy sessions are meant to stand for many idle ones.
  if (!server.work_unit && traffic >= BUSY.bytes && connections > 0 && totals.measured > connections) {
    const ofPeers = (totals.traffic - traffic) / (totals.measured - connections);
    const text = `carries ${bytesPerSecond(traffic)}, where as many sessions elsewhere carry ${bytesPerSecond(ofPeers * connections)}`;
    if (traffic / connections > ofPeers * BUSY.times) findings.push(finding("warn", "busy", text));
  }
  return findings;
}

function serviceFindings({ error, servers, listeners, disputed }) {
  if (error) return [finding("bad", "unreadable", `cannot be read in full: ${error}`)];
  const up = servers.filter((server) => server.state === "up");
  if (up.length === 0) {
    const waiting = listeners.length ? ` for ${count(listeners.length, "listener")}` : "";
    return [finding("bad", "no server", `has no server that is up${waiting}`)];
  }
  if (disputed) return [finding("bad", "no writes", `takes no writes, since its primary is disputed: ${disputed.join(", ")}`)];
  if (servers.some(({ role }) => role) && !servers.some(({ role }) => role === "primary")) {
    return [finding("bad", "no primary", "has no primary")];
  }
  const hasRoom = ({ connections, max_connections: cap }) => cap === null || connections === null || connections < cap;
  return up.some(hasRoom) ? [] : [finding("bad", "full", "has no server with room")];
}

// A service with its loads, its totals and its findings. `rows` has its servers and those that should be there.
function assess(outline, loads) {
  const { listeners = [], kept_drains: kept = [], missing, standbys, error } = outline;
  const servers = outline.servers.map((server, index) => {
    const [connections, share, traffic, work] = loads[index];
    return { ...server, connections, share, traffic, work, isKept: kept.includes(server.endpoint) };
  });
  const measured = servers.filter((server) => server.traffic !== null);
  const totals = {
    sessions: sum(servers.map((server) => server.connections)),
    unknown: servers.filter((server) => server.connections === null).length,
    traffic: measured.length ? sum(measured.map((server) => server.traffic)) : null,
    measured: sum(measured.map((server) => server.connections)),
  };

  const absent = ({ endpoint, name = endpoint }, ...found) => ({ endpoint, name, isMissing: true, findings: [finding(...found)] });
  const rows = [
    ...missing.map((event) => {
      const mood = event.change === "lost" ? "bad" : "warn";
      const time = clock(event.at);
      return absent(event, mood, `${event.change} at ${time}`, `${howItWent(event)}, at ${time}`);
    }),
    ...servers.map((server) => ({ ...server, findings: serverFindings(server, totals) })),
  ];
  for (const endpoint of kept.filter((endpoint) => !rows.some((row) => row.endpoint === endpoint))) {
    rows.push(absent({ endpoint }, "warn", "kept drain, not listed", "is kept drained, and is not listed"));
  }
  rows.forEach((row) => (row.mood = moodOf(row.findings)));

  const service = { ...outline, name: outline.service, servers, listeners, rows, totals };
  const isDead = !error && [servers, listeners, missing, standbys].every((list) => list.length === 0);
  const findings = isDead ? [] : serviceFindings(service);
  return { ...service, isDead, findings, mood: moodOf([...findings, ...rows]) };
}

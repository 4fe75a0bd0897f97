// Where the page's data comes from: the daemon, or the report that it is part of. Both answer the same questions.

const SHOWN_ENTITIES = 5000, DAY_MS = 86400e3;
const before = (time, span) => new Date(Math.max(Date.parse(time) - span, 0)).toISOString();
/** The streams whose rows last from one time until another. */
const spellStreams = status => Object.keys(status.streams).filter(name => status.streams[name].includes("until"));

class Daemon {
  async fetch(path, body) {
    const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
    const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers });
    const answer = await response.json(), cause = answer.error ?? answer.errors?.[0].message;
    if (cause) throw Object.assign(new Error(cause), { status: response.status });
    return answer;
  }

  async query(query, variables) { return (await this.fetch("graphql", { query, variables })).data; }
  status() { return this.fetch("v1/status"); }

  async overview({ streams, cluster }) {
    const { latest = [], rejected = [] } = await this.query(`{ __typename
      ${streams.latest ? `latest(first: ${SHOWN_ENTITIES}) { entity time lat lon }` : ""}
      ${cluster ? "" : "rejected(newest: true, first: 20) { entity time reason detail record }"} }`);
    const newest = latest.reduce((time, row) => (row.time > time ? row.time : time), "");
    const recent = "query($from: String) { hangouts(from: $from, first: 2000) { geohash final } }";
    const { hangouts } = streams.hangouts && newest ? await this.query(recent, { from: before(newest, DAY_MS / 24) }) : {};
    return { entities: latest, hangouts: hangouts ?? [], trails: [], rejected };
  }

  async entity(id, status) {
    const spells = spellStreams(status), { points, latest } = status.streams, names = [...(points ? ["points"] : []), ...spells];
    const { entity } = await this.query(`query($id: ID!) { entity(id: $id) { clock_offset_s horizons { events ${names.join(" ")} }
      ${latest ? "latest { time total_m speed }" : ""} } }`, { id });
    if (!entity || !names.length) return entity && { ...entity, streams: {} };
    const columns = name => status.streams[name].filter(own => /^[a-z]\w*$/i.test(own)).join(" ");
    const fields = spells.map(name => `${name}(entity: $id, from: $from, first: 2000) { final ${columns(name)} }`);
    if (points) fields.unshift("points(entity: $id, from: $from, first: 50000) { time lat lon final }");
    const from = entity.latest && before(entity.latest.time, DAY_MS);
    return { ...entity, streams: await this.query(`query($id: ID!, $from: String) { ${fields.join(" ")} }`, { id, from }) };
  }
}

class Report {
  constructor({ status, rows, thinned }) {
    for (const row of Object.values(rows).flat()) row.final = true;
    const tracks = new Map();
    for (const row of rows.points ?? []) (tracks.get(row.entity) ?? tracks.set(row.entity, []).get(row.entity)).push(row);
    Object.assign(this, { own: status, rows, tracks });
    const thinning = Object.entries(thinned).map(([name, step]) => `, and 1 in ${step} of their ${name}`).join("");
    this.note = `A replay's report. The map has ${count(tracks.size)} of ${count(status.entities)} entities${thinning}.`;
  }

  status() { return this.own; }

  overview() {
    const trails = [...this.tracks.values()], { hangouts = [], rejected } = this.rows;
    return { entities: trails.map(track => track.at(-1)), hangouts, trails, rejected };
  }

  entity(id, status) {
    const points = this.tracks.get(id), own = name => [name, this.rows[name].filter(row => row.entity === id)];
    return points && { latest: points.at(-1), horizons: {}, streams: { points, ...Object.fromEntries(spellStreams(status).map(own)) } };
  }
}

// A Web Mercator map on a canvas. World coordinates run from 0 to 1, east and south.

const EQUATOR_M = 40075017, TILE = 256;

function project({ lat, lon }) {
  const sine = Math.sin((Math.max(-85, Math.min(85, lat)) * Math.PI) / 180);
  return [lon / 360 + 0.5, 0.5 - Math.atanh(sine) / (2 * Math.PI)];
}
const latitudeAt = y => (Math.atan(Math.sinh(Math.PI * (1 - 2 * y))) * 180) / Math.PI;

function geohashCorners(geohash) {
  const lon = [-180, 180], lat = [-90, 90];
  const bits = [...geohash].map(char => "0123456789bcdefghjkmnpqrstuvwxyz".indexOf(char).toString(2).padStart(5, "0"));
  [...bits.join("")].forEach((bit, at) => {
    const range = at % 2 ? lat : lon;
    range[1 - bit] = (range[0] + range[1]) / 2;
  });
  return [{ lat: lat[1], lon: lon[0] }, { lat: lat[0], lon: lon[1] }];
}

class MapView {
  constructor(canvas, tiles, onPick) {
    Object.assign(this, { canvas, tiles, images: new Map(), centre: [0.5, 0.5], scale: 800, fitted: false });
    this.layers = { entities: [], hangouts: [], trails: [], track: [], chosen: null };
    let dragged = 0;
    canvas.onpointerdown = event => { dragged = 0; canvas.setPointerCapture(event.pointerId); };
    canvas.onpointermove = ({ buttons, movementX, movementY }) => {
      if (!buttons) return;
      dragged += Math.abs(movementX) + Math.abs(movementY);
      this.centre = [this.centre[0] - movementX / this.scale, this.centre[1] - movementY / this.scale];
      this.draw();
    };
    canvas.onclick = ({ offsetX, offsetY }) => {
      const apart = row => Math.hypot(this.at(row)[0] - offsetX, this.at(row)[1] - offsetY);
      const [nearest] = this.layers.entities.filter(row => apart(row) < 14).sort((a, b) => apart(a) - apart(b));
      if (nearest && dragged < 4) onPick(nearest.entity);
    };
    canvas.onwheel = event => {
      event.preventDefault();
      this.zoom(2 ** (-event.deltaY / 300), event.offsetX - this.width / 2, event.offsetY - this.height / 2);
    };
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  get width() { return this.canvas.clientWidth; }
  get height() { return this.canvas.clientHeight; }
  pixel([x, y]) {
    return [(x - this.centre[0]) * this.scale + this.width / 2, (y - this.centre[1]) * this.scale + this.height / 2];
  }
  at(place) { return this.pixel(project(place)); }
  world(x, y) {
    return [this.centre[0] + (x - this.width / 2) / this.scale, this.centre[1] + (y - this.height / 2) / this.scale];
  }

  zoom(factor, x = 0, y = 0) {
    const scale = Math.max(TILE, Math.min(TILE * 2 ** 20, this.scale * factor)), shift = 1 / this.scale - 1 / scale;
    Object.assign(this, { scale, centre: [this.centre[0] + x * shift, this.centre[1] + y * shift] });
    this.draw();
  }

  fit(places = this.layers.entities) {
    if (!places.length) return;
    const points = places.map(project);
    const [xs, ys] = [0, 1].map(axis => [Math.min, Math.max].map(end => points.reduce((a, p) => end(a, p[axis]), points[0][axis])));
    this.centre = [(xs[0] + xs[1]) / 2, (ys[0] + ys[1]) / 2];
    this.scale = 0.85 * Math.min(this.width / (xs[1] - xs[0]), this.height / (ys[1] - ys[0]), TILE * 2 ** 16);
    this.fitted = true;
    this.zoom(1);
  }

  show(layers) {
    Object.assign(this.layers, layers);
    if (this.fitted || !this.layers.entities.length) this.draw();
    else this.fit([...this.layers.entities, ...this.layers.trails.flat()]);
  }

  draw() {
    const { canvas, width, height, layers } = this, pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui", lineJoin: "round", fillStyle: colour("land") });
    pen.fillRect(0, 0, width, height);
    if (this.tiles) this.drawTiles(pen);
    else this.drawGraticule(pen);
    for (const trail of layers.trails) this.line(pen, trail, "entity", 1.2, 0.35);
    for (const row of layers.hangouts) this.drawHangout(pen, row);
    const open = layers.track.findIndex(row => !row.final), edge = open < 0 ? layers.track.length : open;
    this.line(pen, layers.track.slice(0, edge), "final", 3);
    this.line(pen, layers.track.slice(Math.max(edge - 1, 0)), "provisional", 3);
    this.drawEntities(pen);
    this.drawScale(pen);
  }

  line(pen, places, name, lineWidth, globalAlpha = 1) {
    pen.save();
    Object.assign(pen, { strokeStyle: colour(name), lineWidth, globalAlpha });
    pen.setLineDash(name === "provisional" ? [6, 4] : []);
    pen.beginPath();
    for (const place of places) pen.lineTo(...this.at(place));
    pen.stroke();
    pen.restore();
  }

  drawHangout(pen, row) {
    const [[left, top], [right, bottom]] = geohashCorners(row.geohash).map(corner => this.at(corner));
    const width = Math.max(right - left, 7), height = Math.max(bottom - top, 7);
    const box = [(left + right - width) / 2, (top + bottom - height) / 2, width, height];
    pen.save();
    pen.fillStyle = pen.strokeStyle = colour(standing(row));
    pen.setLineDash(row.final ? [] : [3, 2]);
    pen.strokeRect(...box);
    pen.globalAlpha = 0.15;
    pen.fillRect(...box);
    pen.restore();
  }

  drawEntities(pen) {
    const { entities, chosen } = this.layers, [dot, text, quiet] = ["entity", "text", "quiet"].map(colour);
    const visible = entities.map(row => [row.entity, ...this.at(row)])
      .filter(([, x, y]) => x > 0 && y > 0 && x < this.width && y < this.height);
    pen.strokeStyle = colour("card");
    for (const [name, x, y] of visible) {
      pen.fillStyle = name === chosen ? text : dot;
      pen.beginPath();
      pen.arc(x, y, name === chosen ? 6 : visible.length > 500 ? 2.5 : 4, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
    const labels = [], others = visible.length <= 40 ? visible.filter(([name]) => name !== chosen) : [];
    for (const [name, x, y] of [...visible.filter(([name]) => name === chosen), ...others]) {
      const label = name.slice(0, 24), right = x + pen.measureText(label).width + 4;
      if (labels.some(own => Math.abs(own.y - y) < 12 && own.x < right && x < own.right)) continue;
      labels.push({ x, y, right });
      pen.fillStyle = name === chosen ? text : quiet;
      pen.fillText(label, x + 9, y - 6);
    }
  }

  drawGraticule(pen) {
    const [[left, top], [right, bottom]] = [this.world(0, 0), this.world(this.width, this.height)];
    const step = roundDown((160 * 360) / this.scale), digits = Math.max(0, -Math.floor(Math.log10(step)));
    Object.assign(pen, { strokeStyle: colour("line"), fillStyle: colour("quiet") });
    pen.beginPath();
    for (let lon = Math.ceil(((left - 0.5) * 360) / step) * step; lon < (right - 0.5) * 360; lon += step) {
      const [x] = this.at({ lat: 0, lon });
      pen.moveTo(x, 0);
      pen.lineTo(x, this.height);
      if (x > 130) pen.fillText(`${Math.abs(lon).toFixed(digits)}°${lon < 0 ? "W" : "E"}`, x + 4, 14);
    }
    for (let lat = Math.ceil(latitudeAt(bottom) / step) * step; lat < latitudeAt(top); lat += step) {
      const [, y] = this.at({ lat, lon: 0 });
      pen.moveTo(0, y);
      pen.lineTo(this.width, y);
      if (y > 60 && y < this.height - 40) pen.fillText(`${Math.abs(lat).toFixed(digits)}°${lat < 0 ? "S" : "N"}`, 6, y - 4);
    }
    pen.stroke();
  }

  drawTiles(pen) {
    const z = Math.min(19, Math.round(Math.log2(this.scale / TILE))), across = 2 ** z, size = this.scale / across;
    const [first, last] = [this.world(0, 0), this.world(this.width, this.height)]
      .map(corner => corner.map(own => Math.max(0, Math.min(across - 1, Math.floor(own * across)))));
    if (this.images.size > 500) this.images.clear();
    for (let x = first[0]; x <= last[0]; x++) {
      for (let y = first[1]; y <= last[1]; y++) {
        const src = this.tiles.replace("{z}", z).replace("{x}", x).replace("{y}", y);
        if (!this.images.has(src)) this.images.set(src, Object.assign(new Image(), { src, onload: () => this.draw() }));
        const image = this.images.get(src);
        if (image.naturalWidth) pen.drawImage(image, ...this.pixel([x / across, y / across]), size + 0.5, size + 0.5);
      }
    }
  }

  drawScale(pen) {
    const perPixel = (EQUATOR_M * Math.cos((latitudeAt(this.centre[1]) * Math.PI) / 180)) / this.scale;
    const length = roundDown(120 * perPixel);
    pen.fillStyle = colour("quiet");
    pen.fillRect(12, this.height - 14, length / perPixel, 2);
    pen.fillText(metres(length), 12, this.height - 19);
  }
}

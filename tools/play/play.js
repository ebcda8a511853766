const $ = id => document.getElementById(id);
const GAME = crypto.randomUUID();  // this tab's own
const POLL_MS = 30;
const SLOW_MS = 3000;  // after which the page says that it is waiting
const HUNG_MS = 20000;  // and gives up. Each time it does, it waits three times as long, as a large model may need
const MANY_SLIDERS = 8;  // beyond which each takes one line, and they can be searched
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const CHOICE_KEYS = "1234567890qwertyuiopasdfghjklzxcvbnm";

let game = null;  // the answer to the last reset
let frame = null;  // the last answer that had pictures
let mode = "paused";  // or "replay", or "run" with the sliders
let steered = false;  // since the last reset
let overridden = false;  // likewise, whether sliders have overridden the replay
let choice = JSON.parse(sessionStorage.getItem("choice")) ?? { start: 0 };  // the player's start, instruction and run
let restart = true;  // whether that choice has still to be sent
let failed = false;
let patience = HUNG_MS;
let values = [];  // of the sliders
let pointer = null;  // while it is down, a function that gives the action
const held = new Set();  // arrow keys, or the numbers of choices
const tapped = new Set();  // since the last frame, so that even the briefest press moves

const clamp = value => Math.max(-1, Math.min(1, value));
const sliders = () => [...$("sliders").querySelectorAll("input")];
const holds = () => [...$("sliders").querySelectorAll("button")];
const isHeld = hold => hold.ariaPressed === "true";
const hasEnded = () => !steered && frame.steps >= game.recorded_steps;

function number(value) {
  if (value === null || value === undefined) return "–";
  if (Math.abs(value) < 1e-4) return "0";
  return Math.abs(value) >= 100 ? value.toFixed(0) : String(Number(value.toPrecision(3)));
}

// Text is only ever appended as text, never parsed.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// ------------------------------------------------------------------------------------------------- after a reset

function goalRing() {
  const ring = element("div", { className: "goal" });
  const { x, y, radius } = game.goal;
  Object.assign(ring.style, { left: `${100 * x}%`, top: `${100 * y}%`, width: `${200 * radius}%` });
  return ring;
}

function buildViews() {
  const [height, width] = game.size;
  const shape = game.cameras.length * width / height;
  $("rows").style.setProperty("--shape", shape);
  $("rows").classList.toggle("beside", shape < 1.7);
  for (const side of ["model", "truth"]) {
    $(side).replaceChildren(...game.cameras.map((camera, index) => {
      const picture = element("img", { alt: `${side}, camera ${camera}`, draggable: false, width, height });
      picture.style.height = "auto";
      const name = camera.replace(/^observation\.images?\./, "");
      const holder = element("div", { className: "picture" }, picture);
      const figure = element("figure", {}, holder, element("figcaption", { title: camera }, name));
      if (game.handles?.camera === index && !game.choices) makeDraggable(figure, picture, side);
      if (game.handles?.camera === index && game.goal) holder.append(goalRing());
      return figure;
    }));
  }
}

function choiceName(choice) {
  if (choice.length === 1) return `${game.action_names[0].replace(/^action 0$/, "action")} ${number(choice[0])}`;
  const parts = choice.flatMap((value, index) => value ? [`${game.action_names[index]} ${number(value)}`] : []);
  return parts.join(", ") || "nothing";
}

function choiceButton(choice, index) {
  const key = CHOICE_KEYS[index] ? [element("kbd", {}, CHOICE_KEYS[index])] : [];
  const button = element("button", {}, ...key, choiceName(choice));
  button.onpointerdown = () => press(index);
  button.onpointerup = button.onpointerleave = button.onpointercancel = () => held.delete(index);
  button.onclick = event => { if (event.detail === 0) tapped.add(index); };  // by the keyboard
  return button;
}

function slider(name, index) {
  const [min, max] = [game.low[index], game.high[index]];
  const input = element("input", { type: "range", step: "any", min, max, disabled: min === max, ariaLabel: name });
  // A finger that lands on a slider moves it at once. It counts only if it does not go on to scroll.
  let touch = null;
  input.onpointerdown = event => { touch = event.pointerType === "touch" ? { value: input.value, x: event.clientX } : null; };
  input.onpointercancel = () => { if (touch) input.value = touch.value; touch = null; render(); };
  input.onpointermove = event => { if (touch && Math.abs(event.clientX - touch.x) > 12) { touch = null; use(); } };
  input.onpointerup = () => { if (touch) { touch = null; use(); } };
  const hold = element("button", { disabled: min === max, ariaLabel: `Hold ${name}`, ariaPressed: false }, "hold");
  hold.onclick = () => { hold.ariaPressed = !isHeld(hold); };
  const use = () => {
    values[index] = input.valueAsNumber;
    if (!isHeld(hold)) mode = "run";
    render();
  };
  input.oninput = () => { if (!touch) use(); };
  const ends = [min, max].map(end => element("small", {}, number(end)));
  return element("div", {}, element("b", { title: `${name}: ${number(min)} to ${number(max)}` }, name), element("output"), hold, ends[0], input, ends[1]);
}

function findSliders() {
  const words = $("find").hidden ? [] : $("find").value.toLowerCase().split(" ");
  for (const input of sliders()) input.parentElement.hidden = !words.every(word => input.ariaLabel.toLowerCase().includes(word));
}

function buildControls() {
  const hasPad = game.world && !game.choices;
  const hasSliders = !game.world && !game.choices;
  const thing = game.state_names[0]?.match(/^(.+) x$/)?.[1] ?? "agent";
  $("pad").hidden = !hasPad;
  $("slider-buttons").hidden = !hasSliders;
  $("zero").disabled = game.low.some((low, index) => low > 0 || game.high[index] < 0);
  $("choices").replaceChildren(...(game.choices ?? []).map(choiceButton));
  $("sliders").replaceChildren(...(hasSliders ? game.action_names.map(slider) : []));
  $("find").hidden = sliders().length <= MANY_SLIDERS;
  $("sliders").classList.toggle("many", !$("find").hidden);
  findSliders();
  $("steering").textContent = hasPad ? `You steer the ${thing}` : "You choose the actions";
  const dragging = game.handles ? `, drag it in “${game.cameras[game.handles.camera]}”,` : "";
  const aim = game.goal && game.handles ? " Push the middle of the block into the green ring." : "";
  const ranges = game.ranges_are_whole ? "those of the training episodes" : "the 1st to the 99th percentile of the training episodes";
  if (hasPad) $("help").textContent = `Use the arrow keys${dragging} or move this joystick.${aim}`;
  else if (hasSliders) $("help").textContent = `Move a slider, and the model runs. Or hold some, and they override the replay. Ranges are ${ranges}.`;
  else $("help").textContent = "Tap a key or a button for one frame, or hold it.";
}

async function reset() {
  const request = choice;
  const isDraft = game && $("instruction").value !== game.instruction && request.keepsDraft;
  let answer;
  try {
    answer = await post("/reset", { start: request.start, instruction: request.instruction }, request.run);
  } catch (error) {
    if (error.status !== 409) throw error;
    startAgain({ start: 0, run: undefined });  // another run has other starts and instructions
    $("notice").textContent = `${error.message} This page now plays that one, from its first start.`;
    $("notice").hidden = false;
    return;
  }
  if (restart) return;  // the player has chosen again meanwhile
  const isSameRobot = game?.run_id === answer.run_id && String(game.action_names) === String(answer.action_names);
  const kept = isSameRobot ? overrides() : [];
  game = frame = answer;
  choose({ ...request, run: game.run_id });
  steered = overridden = false;
  $("about").textContent = `${game.run}, on ${game.dataset}`;
  document.title = `flatworld: ${game.run}`;
  $("start").replaceChildren(...game.starts.map((name, index) => new Option(name, index, false, index === request.start)));
  if (!isDraft) $("instruction").value = game.instruction;
  buildViews();
  buildControls();
  holds().forEach((hold, index) => { hold.ariaPressed = typeof kept[index] === "number"; });
  setSliders(game.action.map((value, index) => kept[index] ?? value));
}

// ------------------------------------------------------------------------------------------------ after a frame

function setSliders(action) {
  values = [...action];
  sliders().forEach((input, index) => { input.value = action[index]; });
}

// For each slider, its value if it is held, and else null.
const overrides = () => holds().map((hold, index) => isHeld(hold) ? values[index] : null);

function outcomeRows() {
  const { model, truth } = frame.outcomes;
  const percent = value => value === null || value === undefined ? "–" : `${Math.round(100 * value)}%`;
  const rows = [];
  if (model.success) rows.push(["task done", percent(model.success[0]), { 0: "no", 1: "yes" }[truth.success?.[0]] ?? "–"]);
  if (model.end) rows.push(["episode ends", percent(model.end[0]), { 0: "no", 1: "yes" }[truth.end?.[0]] ?? "–"]);
  if (model.reward) rows.push(["reward", number(model.reward[0]), number(truth.reward?.[0])]);
  model.state?.forEach((value, index) => rows.push([game.state_names[index], number(value), number(truth.state?.[index])]));
  return rows;
}

function status() {
  if (mode === "replay") return overridden ? "Replaying, with your held sliders" : "Replaying the recorded actions";
  if (steered) return "Your actions";
  if (hasEnded()) return "The recording has ended";
  return frame.steps ? "Paused" : "At the start";
}

function render() {
  if (!game) return;
  for (const side of ["model", "truth"]) {
    $(side).querySelectorAll("img").forEach((picture, index) => { picture.src = frame[`${side}_views`][index]; });
  }
  const isStale = !game.simulated && !frame.follows_recording && (game.has_recording || frame.steps > 0);
  const departure = steered || overridden ? "you chose other actions" : "it had another instruction";
  const reason = game.has_recording ? departure : "this model came with first frames alone";
  $("truth").classList.toggle("stale", isStale);
  $("truth-name").textContent = game.simulated ? "The true world" : "The recording";
  $("caption").hidden = isStale;
  $("sign").hidden = !isStale;
  $("sign").textContent = `No longer the truth: ${reason}`;

  const seconds = steps => (steps * game.seconds_a_step).toFixed(1);
  $("status").textContent = status();
  $("clock").textContent = `${seconds(frame.steps)}${steered ? "" : ` of ${seconds(game.recorded_steps)}`} s`;
  Object.assign($("progress"), { max: game.recorded_steps || 1, value: steered ? 0 : frame.steps });
  const canContinue = frame.steps > 0 && !steered && !hasEnded();
  $("replay").textContent = mode === "replay" ? "Pause" : canContinue ? "Continue" : "Replay";
  $("run").textContent = mode === "run" ? "Pause" : "Run with these values";
  $("run").ariaPressed = mode === "run";
  $("sliders").querySelectorAll("output").forEach((output, index) => { output.value = number(values[index]); });
  [...$("choices").children].forEach((button, index) => {
    button.ariaPressed = frame.steps > 0 && game.choices[index].every((value, i) => value === frame.action[i]);
  });

  const rows = outcomeRows();
  $("outcomes").hidden = !rows.length;
  $("outcomes").querySelector("tbody").replaceChildren(
    ...rows.map(row => element("tr", {}, ...row.map(cell => element("td", {}, cell)))));
  const isPending = $("instruction").value !== game.instruction;
  $("pending").textContent = isPending ? "Not in use yet. Apply starts again with it." : "";
  if (!game.reads_instruction) $("pending").textContent = "This model was trained to ignore instructions.";
}

// ------------------------------------------------------------------------------------------------------ the loop

async function post(path, body, run) {
  const headers = { "Content-Type": "application/json", "X-Game": GAME, ...(run && { "X-Run": run }) };
  const timer = setTimeout(() => { $("waiting").hidden = false; }, SLOW_MS);
  const signal = AbortSignal.timeout(patience);
  let response, text;
  try {
    response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
    text = await response.text();
  } catch (error) {
    if (signal.aborted) patience *= 3;
    const cause = signal.aborted ? "does not answer" : "has gone";
    throw new Error(`The server ${cause}. Run it again, and then start again here.`);
  } finally {
    clearTimeout(timer);
    $("waiting").hidden = true;
  }
  if (!response.ok) throw Object.assign(new Error(text), { status: response.status });
  return JSON.parse(text);
}

// The action for the next frame: null replays the recording, and undefined waits.
function nextAction() {
  const pressed = [...new Set([...held, ...tapped])];
  tapped.clear();
  if (pointer || pressed.length) {
    mode = "paused";
    if (game.choices) return game.choices[pressed.at(-1)];
    return pointer?.() ?? [0, 1].map(axis => pressed.reduce((sum, key) => sum + ARROWS[key][axis], 0));
  }
  if (mode === "run") return values;
  return mode === "replay" ? null : undefined;
}

// Returns how long this turn should last, so that the game runs no faster than the world did.
async function advance() {
  if (restart) {
    restart = false;
    await reset();
    render();
  }
  if (restart) return 0;
  const action = nextAction();
  const [x, y] = game.world && action ? action : [0, 0];
  $("knob").style.translate = `${2 * x}rem ${2 * y}rem`;
  if (action === undefined) return POLL_MS;
  steered ||= action !== null;
  const override = action === null && holds().some(isHeld) ? overrides() : undefined;
  overridden ||= Boolean(override);
  const answer = await post("/step", { action, override }, game.run_id);
  if (!answer.ended) frame = answer;
  if (action === null && mode === "replay" && !restart) {
    setSliders(frame.action.map((value, index) => overrides()[index] ?? value));
    if (answer.ended || hasEnded()) mode = "paused";
  }
  render();
  return 1000 * game.seconds_a_frame;
}

// One request at a time, so that a reset never overtakes a step.
async function loop() {
  const began = performance.now();
  let duration = POLL_MS;
  try {
    if (!failed) duration = await advance();
  } catch (error) {
    failed = true;
    mode = "paused";
    $("error").hidden = false;
    $("error").firstElementChild.textContent = error.message;
    render();
  }
  setTimeout(loop, Math.max(0, duration - (performance.now() - began)));
}

function choose(request) {
  choice = { run: choice.run, ...request };
  sessionStorage.setItem("choice", JSON.stringify(choice));
}

function startAgain(request, nextMode = "paused") {
  choose(request);
  restart = true;
  mode = nextMode;
  failed = false;
  $("error").hidden = $("notice").hidden = true;
  held.clear();
  tapped.clear();
}

// --------------------------------------------------------------------------------------------------------- input

const sameAgain = () => ({ ...choice, keepsDraft: true });

function press(control) {
  held.add(control);
  tapped.add(control);
}

function controlOf(event) {
  if (game?.choices) {
    const index = event.key.length === 1 ? CHOICE_KEYS.indexOf(event.key.toLowerCase()) : -1;
    return index >= 0 && index < game.choices.length ? index : undefined;
  }
  return game?.world && event.key in ARROWS ? event.key : undefined;
}

// While the pointer is down on `surface`, `toAction` turns its place there, from 0 to 1, into an action.
function track(surface, toAction, showsTarget) {
  const follow = event => {
    const box = surface.getBoundingClientRect();
    const place = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
    pointer = () => toAction(place).map(clamp);
    $("target").hidden = !showsTarget;
    Object.assign($("target").style, { left: `${event.clientX}px`, top: `${event.clientY}px` });
  };
  surface.onpointerdown = event => { surface.setPointerCapture(event.pointerId); follow(event); };
  surface.onpointermove = event => { if (pointer) follow(event); };
  surface.onpointerup = surface.onpointercancel = release;
}

function release() {
  pointer = null;
  $("target").hidden = true;
}

function makeDraggable(figure, picture, side) {
  figure.className = "draggable";
  track(picture, place => {
    const way = place.map((at, axis) => 14 * (at - frame.handles[side][axis]));  // it slows down as it arrives
    return way.map(part => part / Math.max(1, ...way.map(Math.abs)));
  }, true);
}

track($("pad"), place => place.map(at => (at - 0.5) * 3), false);
onkeydown = event => {
  const control = controlOf(event);
  if (control === undefined || event.target === $("instruction") || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) press(control);
};
onkeyup = event => held.delete(controlOf(event));
onblur = () => { held.clear(); release(); };
$("replay").onclick = () => {
  if (mode === "replay") mode = "paused";
  else if (restart) mode = "replay";
  else if (failed || steered || hasEnded()) startAgain(sameAgain(), "replay");
  else mode = "replay";
  render();
};
$("run").onclick = () => { mode = mode === "run" ? "paused" : "run"; render(); };
$("zero").onclick = () => { setSliders(values.map(() => 0)); render(); };
$("home").onclick = () => { setSliders(game.action); render(); };
$("reset").onclick = $("again").onclick = () => startAgain(sameAgain());
$("start").onchange = () => startAgain({ start: $("start").selectedIndex });
$("find").oninput = findSliders;
$("instruction").oninput = render;
$("form").onsubmit = event => {
  event.preventDefault();
  $("instruction").blur();
  startAgain({ start: $("start").selectedIndex, instruction: $("instruction").value });
};
loop();

// The open chat: sending, stopping, editing and saving it.

import { activity } from "./activity.js";
import { Answer } from "./answer.js";
import { countChats, drawChats, setListOpen } from "./chats.js";
import { button, byId, duration, isEnter, number, randomId, setText } from "./dom.js";
import { readDraft, setDraft, startDraft } from "./draft.js";
import { onPoll, server } from "./server.js";
import { chosenModel, keepModel, requestSettings } from "./settings.js";
import { MAX_CHATS, deleteChat, loadChat, onChangeElsewhere, remembered, saveChat } from "./storage.js";
import { drawTurns, followEnd } from "./turns.js";

const TITLE_CHARS = 80;
const TOO_LONG = ["context_length_exceeded", "prompt_too_long", "request_too_large"];
const [message, problem] = [byId("message"), byId("problem")];
// A tab goes back to its own chat, and a new tab to the last that was open.
const openIds = [remembered("chat", "sessionStorage"), remembered("chat")];

const newChat = () => ({ id: randomId(), turns: [], dropsOldTurns: false, isSaved: false });
let chat = newChat();
// The answer under way: its `answer`, its `turn`, and what `undo`es the question if nothing comes.
let live = null;
let frame = 0;
let problemCause = null;

const actions = {
  edit: (turn, text) => ask(before(turn), { ...turn, text }),
  retry: (turn) => ask(before(turn).slice(0, -1), before(turn).at(-1)),
  open: async (id) => (await open(id), setListOpen(false), message.focus()),
  remove: async (id) => {
    if (id === chat.id) show(newChat());
    await deleteChat(id);
    drawChats(chat.id, actions);
    message.focus();
  },
};
const before = (turn) => chat.turns.slice(0, chat.turns.indexOf(turn));

function send() {
  const draft = readDraft();
  if (live || !(draft.text || draft.images.length)) return;
  setDraft();
  ask(chat.turns, { role: "user", ...draft }, () => {
    const typed = readDraft();
    setDraft({ text: `${draft.text}\n\n${typed.text}`.trim(), images: [...draft.images, ...typed.images] });
  });
}

// The turns that it replaces come back if there is no answer, so a refusal costs nothing.
async function ask(earlier, question, restoreDraft = null) {
  stop();
  showProblem("");
  const [answer, former] = [new Answer(), chat.turns];
  const turn = { role: "assistant", text: "", reasoning: "", facts: [] };
  const undo = () => ((chat.turns = former), restoreDraft?.());
  chat.turns = [...earlier, question, turn];
  const own = (live = { answer, turn, undo });
  draw();
  followEnd();
  let [response, error] = [null, null];
  try {
    const input = [...earlier, question].filter((one) => one.text || one.images?.length).map(asInput);
    const request = { ...requestSettings(), input, truncation: chat.dropsOldTurns ? "auto" : "disabled" };
    keepModel();
    response = await answer.run(request, () => (frame ||= requestAnimationFrame(draw)));
  } catch (refusal) {
    error = refusal;
  }
  if (live !== own) return; // it was stopped
  error ??= response.error;
  turn.error = error?.message;
  const isKept = finish(factsOf(answer, response), !error);
  if (!isKept) explain(error, earlier, () => (restoreDraft ? send() : ask(earlier, question)));
}

function stop() {
  if (live) finish([...factsOf(live.answer), "stopped"], false);
}

// Tells whether the answer is kept.
function finish(facts, isWhole) {
  const { answer, turn, undo } = live;
  const isKept = isWhole || answer.firstAt !== null;
  live = null;
  answer.stop();
  Object.assign(turn, { text: answer.text, reasoning: answer.reasoning, facts });
  if (isKept) save(chat);
  else undo();
  draw();
  return isKept;
}

function asInput({ role, text, images = [] }) {
  if (!images.length) return { role, content: text };
  const parts = images.map((url) => ({ type: "input_image", image_url: url }));
  return { role, content: text ? [...parts, { type: "input_text", text }] : parts };
}

function factsOf({ sentAt, firstAt, lastAt }, response = null) {
  const facts = firstAt ? [`${duration(firstAt - sentAt)} to first token`] : [];
  const tokens = response?.usage?.output_tokens;
  if (tokens > 1 && lastAt > firstAt) facts.push(`${number((1000 * (tokens - 1)) / (lastAt - firstAt))} tokens/s`);
  if (tokens) facts.push(`${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`);
  if (response?.status === "incomplete") facts.push("cut off at the token limit");
  return facts;
}

function explain(error, earlier, again) {
  if (!TOO_LONG.includes(error.code)) return showProblem(error.message);
  const length = byId("length").value.trim() ? ", or lower the longest answer in Settings" : "";
  if (!earlier.length || chat.dropsOldTurns) {
    return showProblem(`This message is too long for the model. Shorten it${length}. ${error.message}`);
  }
  const forget = button("Leave out the oldest messages", () => {
    chat.dropsOldTurns = true;
    message.focus();
    again();
  });
  const advice = `Shorten your message or start a new chat${length}.`;
  return showProblem(`The chat is too long for the model. ${advice} ${error.message} `, forget);
}

// A problem lasts until the user acts, or the model or the connection changes.
const cause = () => JSON.stringify([byId("model").value, chosenModel()?.status, server.error?.code]);

function showProblem(text, ...buttons) {
  problem.replaceChildren(text, ...buttons);
  problem.hidden = !text;
  problemCause = cause();
}

function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  if (live) {
    const { answer, turn } = live;
    Object.assign(turn, { text: answer.text, reasoning: answer.reasoning, facts: factsOf(answer) });
  }
  const focused = document.activeElement;
  byId("send").hidden = Boolean(live);
  byId("stop").hidden = !live;
  setText(byId("activity"), activity(server, chosenModel(), live?.answer));
  drawTurns(chat.turns, live?.turn, actions);
  if (focused.hidden || !focused.isConnected) message.focus();
}

async function save(own, turns = own.turns) {
  if (!own.isSaved && countChats() >= MAX_CHATS) {
    return showProblem(`This chat is not saved, as the page keeps ${number(MAX_CHATS)}. Delete some.`);
  }
  own.isSaved = true;
  const title = [...turns[0].text.slice(0, 1000).replace(/\s+/g, " ")].slice(0, TITLE_CHARS).join("");
  try {
    await saveChat({ ...own, turns }, title || "An image");
  } catch {
    showProblem("This chat is not saved: the browser's storage is full or turned off. Deleting chats may help.");
  }
  return drawChats(chat.id, actions);
}

// So that a tab which is closed, or crashes, keeps what had come.
function saveUnfinished() {
  if (!live?.answer.firstAt) return;
  const { answer, turn } = live;
  const unfinished = { ...turn, text: answer.text, facts: [...factsOf(answer), "stopped"] };
  save(chat, [...before(turn), unfinished]);
}

function show(other) {
  stop();
  chat = other;
  for (const id of openIds) id.set(chat.id);
  showProblem("");
  draw();
  followEnd();
  drawChats(chat.id, actions);
}

async function open(id) {
  const found = id && (await loadChat(id).catch(() => null));
  show(found || newChat());
}

export function startChat() {
  startDraft(showProblem);
  open(openIds[0].get() ?? openIds[1].get());
  onChangeElsewhere((id) => (id === chat.id && !live ? open(id) : drawChats(chat.id, actions)));
  onPoll(() => {
    if (problemCause !== cause()) showProblem("");
    draw();
    saveUnfinished();
  });
  // Send and Stop take each other's place, so the second half of a double click means nothing.
  const onClick = (id, action) =>
    byId(id).addEventListener("click", (event) => {
      event.preventDefault();
      if (event.detail < 2) action();
    });
  onClick("send", send);
  onClick("stop", stop);
  onClick("new-chat", () => (show(newChat()), setListOpen(false), message.focus()));
  message.addEventListener("keydown", (event) => isEnter(event) && (event.preventDefault(), send()));
  for (const id of ["message", "settings", "model", "key"]) byId(id).addEventListener("input", () => showProblem(""));
  addEventListener("keydown", (event) => {
    const isForStop = event.key === "Escape" && !event.isComposing && !event.defaultPrevented;
    if (isForStop && !byId("chat-view").hidden) stop();
  });
  addEventListener("pagehide", stop);
}

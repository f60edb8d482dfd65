// The open chat: sending, stopping, editing and saving it.

import { activity } from "./activity.js";
import { countChats, drawChats, setListOpen } from "./chats.js";
import { button, byId, isEnter, number, randomId, setText } from "./dom.js";
import { readDraft, setDraft, startDraft } from "./draft.js";
import { Exchange } from "./exchange.js";
import { onPoll, server } from "./server.js";
import { chosenModel, keepModel, requestSettings } from "./settings.js";
import { MAX_CHATS, deleteChat, loadChat, onChangeElsewhere, remembered, saveChat } from "./storage.js";
import { drawTurns, followEnd } from "./turns.js";

const TITLE_CHARS = 80;
const MAX_ANSWERS = 4; // a browser opens six connections to a server, and the status needs one
const TOO_LONG = ["context_length_exceeded", "prompt_too_long", "request_too_large"];
const [message, problem] = [byId("message"), byId("problem")];
// A tab goes back to its own chat, and a new tab to the last that was open.
const openIds = [remembered("chat", "sessionStorage"), remembered("chat")];

const newChat = () => ({ id: randomId(), turns: [], dropsOldTurns: false, isSaved: false });
let chat = newChat();
const exchanges = new Map(); // under way, by the id of their chat
let hasChanges = false; // in an editor of the open chat
let frame = 0;
let problemCause = null;

const live = () => exchanges.get(chat.id);
const before = (turn) => chat.turns.slice(0, chat.turns.indexOf(turn));

const actions = {
  edit: (turn, text) => ask(before(turn), { ...turn, text, edited: undefined }),
  retry: (turn) => {
    const isMeant = turn === chat.turns.at(-1) || confirm("Replace this answer, and all that follows it?");
    if (isMeant) ask(before(turn).slice(0, -1), before(turn).at(-1));
  },
  noteChange: () => (hasChanges = true),
  open: async (id) => (await open(id), setListOpen(false), message.focus()),
  remove: async (id) => {
    exchanges.get(id)?.stop();
    if (id === chat.id) show(newChat());
    await deleteChat(id);
    drawChats(chat.id, actions);
    message.focus();
  },
};

function send() {
  const draft = readDraft();
  if (!(draft.text || draft.images.length)) return;
  if (live()) return showProblem("An answer is still being written. Wait for it, or press Stop.");
  setDraft();
  ask(chat.turns, { role: "user", ...draft }, () => {
    const typed = readDraft();
    setDraft({ text: `${draft.text}\n\n${typed.text}`.trim(), images: [...draft.images, ...typed.images] });
  });
}

async function ask(earlier, question, restoreDraft = null) {
  live()?.stop();
  showProblem("");
  const exchange = new Exchange(chat, [...earlier, question]);
  const end = (response, error) => {
    if (exchanges.get(exchange.chat.id) !== exchange) return; // it was stopped
    exchanges.delete(exchange.chat.id);
    const isKept = exchange.end(response, error);
    if (isKept) save(exchange.chat);
    else restoreDraft?.();
    draw();
    if (isKept || !error) return;
    if (exchange.chat === chat) explain(error, earlier, () => (restoreDraft ? send() : ask(earlier, question)));
    else showProblem(`A message in another chat got no answer. ${error.message}`);
  };
  exchanges.set(chat.id, Object.assign(exchange, { stop: () => end(null, null) }));
  draw();
  followEnd();
  try {
    if (exchanges.size > MAX_ANSWERS) throw new Error(`${MAX_ANSWERS} other chats are being answered. Wait, or stop one.`);
    const request = { ...requestSettings(), input: exchange.input, truncation: chat.dropsOldTurns ? "auto" : "disabled" };
    keepModel();
    const response = await exchange.answer.run(request, () => (frame ||= requestAnimationFrame(draw)));
    end(response, response?.error);
  } catch (error) {
    end(null, error);
  }
}

function explain(error, earlier, again) {
  if (!TOO_LONG.includes(error.code)) return showProblem(error.message);
  const isForAnswer = error.message.includes(` ${byId("length").value.trim()} for the answer`);
  const length = isForAnswer ? ", or lower the longest answer in Settings" : "";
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

// A problem lasts until the user acts, an answer ends, or the model or the connection changes.
const cause = () => JSON.stringify([byId("model").value, chosenModel()?.status, server.error?.code, exchanges.size]);

function showProblem(text, ...buttons) {
  problem.replaceChildren(text, ...buttons);
  problem.hidden = !text;
  problemCause = cause();
}

function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  live()?.refresh();
  if (problemCause !== cause()) showProblem("");
  const focused = document.activeElement;
  byId("send").hidden = Boolean(live());
  byId("stop").hidden = !live();
  setText(byId("activity"), activity(server, chosenModel(), live()?.answer));
  drawTurns(chat.turns, live()?.turn, actions);
  if (focused.hidden || !focused.isConnected) message.focus();
}

async function save(own, turns = own.turns) {
  if (!turns.length) return null;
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

function saveChanges() {
  if (hasChanges) save(chat, live()?.turnsSoFar);
  hasChanges = false;
}

function show(other) {
  saveChanges();
  chat = other;
  for (const id of openIds) id.set(chat.id);
  showProblem("");
  draw();
  followEnd();
  drawChats(chat.id, actions);
}

async function open(id) {
  const found = exchanges.get(id)?.chat ?? (id && (await loadChat(id).catch(() => null)));
  show(found || newChat());
}

export function startChat() {
  startDraft(showProblem);
  open(openIds[0].get() ?? openIds[1].get());
  onChangeElsewhere((id) => (id === chat.id && !live() ? open(id) : drawChats(chat.id, actions)));
  onPoll(() => {
    draw();
    saveChanges();
    for (const { chat: own, answer, turnsSoFar } of exchanges.values()) if (answer.firstAt) save(own, turnsSoFar);
  });
  // Send and Stop take each other's place, so the second half of a double click means nothing.
  const onClick = (id, action) =>
    byId(id).addEventListener("click", (event) => {
      event.preventDefault();
      if (event.detail < 2) action();
    });
  onClick("send", send);
  onClick("stop", () => live()?.stop());
  onClick("new-chat", () => (show(newChat()), setListOpen(false), message.focus()));
  message.addEventListener("keydown", (event) => isEnter(event) && (event.preventDefault(), send()));
  for (const id of ["message", "settings", "model", "key"]) byId(id).addEventListener("input", () => showProblem(""));
  addEventListener("keydown", (event) => {
    const isForStop = event.key === "Escape" && !event.isComposing && !event.defaultPrevented;
    if (isForStop && !byId("chat-view").hidden) live()?.stop();
  });
  addEventListener("pagehide", () => {
    saveChanges();
    for (const exchange of [...exchanges.values()]) exchange.stop();
  });
}

// The list of saved chats. On a narrow screen, a button shows it.

import { button, byId, element } from "./dom.js";
import { listChats } from "./storage.js";

const toggle = byId("show-chats");
let shown = "";

export function setListOpen(isOpen) {
  toggle.ariaExpanded = String(isOpen);
  byId("chats").classList.toggle("open", isOpen);
}

export const countChats = () => byId("chat-list").children.length;

export async function drawChats(currentId, { open, remove }) {
  const chats = await listChats().catch(() => []);
  const state = JSON.stringify([currentId, chats.map(({ id, title }) => [id, title])]);
  if (state === shown) return; // or the focus would be lost
  shown = state;
  const items = chats.map(({ id, title }) =>
    element(
      "li",
      {},
      button(title, () => open(id), { class: "title", dir: "auto", "aria-current": id === currentId }),
      button("×", () => confirm(`Delete the chat "${title}"?`) && remove(id), { "aria-label": `Delete ${title}` }),
    ),
  );
  byId("chat-list").replaceChildren(...items);
}

toggle.addEventListener("click", () => setListOpen(toggle.ariaExpanded !== "true"));

// Switches between the two views, and keeps the key for as long as the tab is open.

import { listModels } from "./chat.js";
import { byId } from "./dom.js";
import { watchStatus } from "./status.js";

const STORED_KEY = "headrace-key";

function showView() {
  const view = location.hash === "#status" ? "status" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.ariaCurrent = isShown ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
}

const key = byId("key");
key.value = sessionStorage.getItem(STORED_KEY) ?? "";
key.addEventListener("change", () => {
  sessionStorage.setItem(STORED_KEY, key.value);
  listModels();
});
addEventListener("hashchange", showView);
showView();
listModels();
watchStatus();

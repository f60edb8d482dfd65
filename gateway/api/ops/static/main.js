// Switches between the views, and keeps the key for as long as the tab is open.

import { listModels } from "./chat.js";
import { byId } from "./dom.js";
import { watchStatus } from "./status.js";
import { showUsage } from "./usage.js";

const STORED_KEY = "headrace-key";

function showView() {
  const view = ["#status", "#usage"].includes(location.hash) ? location.hash.slice(1) : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.ariaCurrent = isShown ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
  showUsage();
}

const key = byId("key");
key.value = sessionStorage.getItem(STORED_KEY) ?? "";
key.addEventListener("change", () => {
  sessionStorage.setItem(STORED_KEY, key.value);
  listModels();
  showUsage();
});
addEventListener("hashchange", showView);
showView();
listModels();
watchStatus();

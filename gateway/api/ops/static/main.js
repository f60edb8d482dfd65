// Switches between the views, and keeps the key for as long as the tab is open.

import "./status.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { pollNow, watchServer } from "./server.js";
import { remembered } from "./storage.js";
import { keepScroll } from "./turns.js";
import { showUsage } from "./usage.js";

function showView() {
  const view = ["#status", "#usage"].includes(location.hash) ? location.hash.slice(1) : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${view}`;
    link.ariaCurrent = isShown ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = !isShown;
  }
  keepScroll();
  showUsage();
}

const [key, storedKey] = [byId("key"), remembered("key", "sessionStorage")];
key.value = storedKey.get() ?? "";
key.addEventListener("change", () => {
  storedKey.set(key.value);
  pollNow();
  showUsage();
});
addEventListener("hashchange", showView);
showView();
startChat();
watchServer();

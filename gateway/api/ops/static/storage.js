// What the browser keeps. Servers behind one host have different paths, and so different stores.

const SCOPE = `headrace ${location.pathname}`;
export const MAX_CHATS = 1000;

// One small value. A browser that forbids storage only forgets it.
export function remembered(name, area = "localStorage") {
  const attempt = (action) => {
    try {
      return action(window[area], `${SCOPE} ${name}`);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((store, key) => JSON.parse(store.getItem(key))),
    set: (value) => attempt((store, key) => store.setItem(key, JSON.stringify(value))),
  };
}

// Titles are apart from the chats, so that listing them reads no images.
const STORES = ["titles", "chats"];
const otherTabs = new BroadcastChannel(SCOPE);
let opening = null;

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

function open() {
  const request = indexedDB.open(SCOPE, 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  return settled(request);
}

async function read(name, ask) {
  return settled(ask((await (opening ??= open())).transaction(name).objectStore(name)));
}

async function change(id, action) {
  const transaction = (await (opening ??= open())).transaction(STORES, "readwrite");
  action(...STORES.map((name) => transaction.objectStore(name)));
  transaction.commit(); // or a page that is closing would lose it
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  otherTabs.postMessage(id);
}

export const loadChat = (id) => read("chats", (chats) => chats.get(id));

export async function listChats() {
  return (await read("titles", (titles) => titles.getAll())).sort((one, other) => other.savedAt - one.savedAt);
}

export const saveChat = (chat, title) =>
  change(chat.id, (titles, chats) => {
    titles.put({ id: chat.id, title, savedAt: Date.now() });
    chats.put(chat);
  });

export const deleteChat = (id) => change(id, (...stores) => stores.forEach((store) => store.delete(id)));

export const onChangeElsewhere = (listener) => otherTabs.addEventListener("message", ({ data }) => listener(data));

// The chosen model and the settings, which the browser remembers.

import { byId, element } from "./dom.js";
import { onPoll, server } from "./server.js";
import { remembered } from "./storage.js";

const FIELDS = ["system", "temperature", "length", "thinking"];
const TEMPERATURE = /^([01]([.,]\d*)?|[.,]\d+|2([.,]0*)?)$/;
const LENGTH = /^[1-9]\d{0,8}$/;
const [model, toggle] = [byId("model"), byId("show-settings")];
const [storedFields, storedModel] = [remembered("settings"), remembered("model")];

// A model that has not loaded yet may turn out to chat.
const chatModels = () => (server.status?.models ?? []).filter(({ tasks }) => tasks?.includes("chat") ?? true);

export const chosenModel = () => chatModels().find(({ names }) => names.includes(model.value));

// The fields of a request that the settings give.
export function requestSettings() {
  const effort = byId("thinking").value;
  return {
    model: model.value || null,
    instructions: byId("system").value.trim() || null,
    temperature: numberIn("temperature", TEMPERATURE, "The temperature must be from 0 to 2, such as 0.7."),
    max_output_tokens: numberIn("length", LENGTH, "The longest answer must be a number from 1 up, such as 500."),
    ...(effort && { reasoning: { effort } }),
  };
}

function numberIn(id, form, advice) {
  const text = byId(id).value.normalize("NFKC").trim();
  if (!text || form.test(text)) return text ? Number(text.replace(",", ".")) : null;
  setOpen(true);
  throw new Error(advice);
}

function setOpen(isOpen) {
  toggle.ariaExpanded = String(isOpen);
  byId("settings").hidden = !isOpen;
}

function listModels() {
  const models = chatModels();
  const names = models.flatMap(({ names }) => names);
  if (names.join("\n") !== [...model.options].map(({ value }) => value).join("\n")) {
    model.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  const usable = models.filter(({ replicas }) => !replicas.every(({ state }) => state === "failed"));
  const first = (usable.find(({ tasks }) => tasks) ?? usable[0] ?? models[0])?.names[0] ?? "";
  const wanted = model.dataset.chosen;
  const choice = names.includes(wanted) ? wanted : first;
  if (model.value !== choice) model.value = choice;
}

// Once it has answered, it stays chosen when a model before it finishes loading.
export const keepModel = () => storedModel.set((model.dataset.chosen = model.value));

model.dataset.chosen = storedModel.get() ?? "";
model.addEventListener("change", keepModel);
for (const id of FIELDS) byId(id).value = storedFields.get()?.[id] ?? "";
byId("settings").addEventListener("input", () =>
  storedFields.set(Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]))),
);
byId("settings").addEventListener("submit", (event) => event.preventDefault());
toggle.addEventListener("click", () => setOpen(byId("settings").hidden));
onPoll(listModels);

// The message that is being written, with its images.

import { button, byId, element } from "./dom.js";
import { onPoll } from "./server.js";
import { chosenModel } from "./settings.js";
import { remembered } from "./storage.js";

const MAX_IMAGES = 8;
const LONGEST_SIDE = 2048; // models scale a larger one down anyway
const [message, files] = [byId("message"), byId("image-files")];
const storedText = remembered("draft");
let images = [];

export const readDraft = () => ({ text: message.value.trim(), images });

export function setDraft(draft = { text: "", images: [] }) {
  storedText.set((message.value = draft.text));
  setImages(draft.images);
}

function setImages(urls) {
  images = urls;
  const items = urls.map((src, place) => {
    const remove = () => (setImages(images.toSpliced(place, 1)), message.focus());
    const label = { "aria-label": `Remove image ${place + 1}` };
    return element("li", {}, element("img", { src, alt: `Image ${place + 1}` }), button("×", remove, label));
  });
  byId("attachments").replaceChildren(...items);
  byId("attachments").hidden = !urls.length;
}

// The browser turns it upright, and into a format that every model takes.
async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

// Gives what went wrong, if anything did.
async function attach(chosen) {
  if (!chosenModel()?.takes_images) return "This model takes only text, so the file is not attached.";
  for (const file of chosen) {
    if (images.length >= MAX_IMAGES) return `A message can have ${MAX_IMAGES} images.`;
    const url = await dataUrl(file).catch(() => null);
    if (!url) return `This browser cannot read ${file.name} as an image. Try PNG or JPEG.`;
    setImages([...images, url]);
  }
  return "";
}

export function startDraft(showProblem) {
  message.value = storedText.get() ?? "";
  message.addEventListener("input", () => storedText.set(message.value));
  const take = (event, { files: given }) => {
    if (!given.length) return;
    event.preventDefault();
    attach([...given]).then(showProblem);
  };
  byId("attach").addEventListener("click", () => files.click());
  files.addEventListener("change", (event) => (take(event, files), (files.value = "")));
  // Cells that are copied from a spreadsheet come with a picture of them.
  message.addEventListener("paste", (event) => event.clipboardData.getData("text") || take(event, event.clipboardData));
  byId("chat-view").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  byId("chat-view").addEventListener("drop", (event) => take(event, event.dataTransfer));
  const offer = () => (byId("attach").hidden = !chosenModel()?.takes_images);
  onPoll(offer);
  byId("model").addEventListener("change", offer);
}

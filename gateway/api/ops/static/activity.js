// Says what the server is doing, in a user's words. It is worked out anew, so none of it lingers.

import { Refusal } from "./api.js";

const SILENCE_MS = 3000;
const GOES_ON = "The answer will go on from where it stopped.";

// `answer` is the one under way, if there is one.
export function activity({ status, error }, model, answer) {
  if (error instanceof Refusal) return "";
  if (error || answer?.isReconnecting) {
    return answer ? "The connection to the server is lost. The answer will go on when the server is back." : "";
  }
  if (!status) return "Connecting to the server…";
  if (!model) {
    return "This server has no model that can chat. Serve one that has a chat template, such as an Instruct model.";
  }
  return ofEngine(model, answer) ?? (answer ? ofAnswer(model, answer) : "");
}

function ofEngine({ replicas, status, tasks }, answer) {
  const has = (state) => replicas.some((replica) => replica.state === state);
  const next = !answer ? "" : answer.firstAt ? ` ${GOES_ON}` : " Your message will be answered after that.";
  const progress = replicas.find((replica) => replica.progress)?.progress;
  const stage = progress ? `: ${progress}` : "";
  if (status === "shutting_down") return "The server is stopping.";
  if (has("ready")) return null;
  if (!replicas.length) return `The server is waiting for a worker to join it.${next}`;
  if (replicas.every(({ state }) => state === "failed")) return "The model cannot be started. The server's log says why.";
  if (has("stalled")) return `The engine is not responding. If it stays so, it will be restarted.${next}`;
  if (has("stale")) return "The model is waiting for its trainer's weights.";
  if (status === "engine_lost" && tasks) return `The engine stopped and is restarting${stage}.${next}`;
  if (has("loading") || has("restarting")) return `The model is loading${stage}.${next}`;
  if (answer) return `The model is waiting for its turn to be loaded.${next}`;
  return "The model is not loaded. Sending a message will load it.";
}

function ofAnswer({ interactive, bulk }, answer) {
  const waiting = interactive.waiting + (answer.isAccepted && !interactive.started ? bulk.waiting : 0);
  if (answer.refusal) return `${answer.refusal.message} The page keeps trying.`;
  if (answer.firstAt) {
    return performance.now() - answer.lastAt < SILENCE_MS ? "" : `The engine has paused. ${GOES_ON}`;
  }
  if (waiting > 1) return `Waiting in the queue, which has ${waiting} requests.`;
  return waiting ? "Waiting in the queue." : "The model is reading the chat…";
}

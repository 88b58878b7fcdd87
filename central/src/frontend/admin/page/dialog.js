// The dialog in which an operator confirms a change, and then reads what came of it.

import { problemOf, sentence } from "./api.js";
import { byId, element, notice, show } from "./dom.js";
import { refetch } from "./state.js";

/** @import { Reply } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {Record<string, string>} Values */
/**
 * @typedef {object} Change
 * @property {string} verb The label of the button that makes the change.
 * @property {string} subject
 * @property {string} effect What the change will do, in a sentence or two.
 * @property {Element[]} fields Every change also has a field for its reason.
 * @property {(values: Values) => Promise<Child[]>} [preview]
 * @property {(values: Values) => Promise<Reply>} send `values.force` is set once a guard has been overruled.
 * @property {(body: any) => string} outcome
 */

const TYPING_PAUSE_MS = 300;

const dialog = /** @type {HTMLDialogElement} */ (byId("change"));
const form = /** @type {HTMLFormElement} */ (byId("change-form"));

/** @type {Change | null} */
let current = null;
let isSending = false;
/** Numbers the previews, so that a slow one cannot replace a later one. */
let previews = 0;

/** @param {string} label @param {Element} input @param {string} [hint] */
export const field = (label, input, hint) =>
  element("label", {}, label, input, hint && element("small", {}, hint));

/** @param {string} name @param {import("./dom.js").Attributes} [attributes] */
export const textInput = (name, attributes) =>
  element("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @param {Change} change */
export function propose(change) {
  current = change;
  show(byId("change-title"), `${change.verb} `, element("bdi", {}, change.subject));
  show(byId("change-effect"), change.effect);
  const reason = field(
    "Reason",
    textInput("reason", { maxlength: 200 }),
    "Optional. It goes in the audit log.",
  );
  byId("change-fields").replaceChildren(...change.fields, reason);
  show(byId("change-preview"), change.preview && notice("info", "Counting the recent requests that match…"));
  show(byId("change-outcome"));
  show(byId("confirm"), change.verb);
  show(byId("cancel"), "Cancel");
  byId("confirm").hidden = false;
  dialog.showModal();
  updatePreview(0);
}

/** @returns {Values} */
const values = () =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, `${value}`.trim()]));

/** @param {number} delayMs */
async function updatePreview(delayMs) {
  const number = ++previews;
  await new Promise((resolve) => setTimeout(resolve, delayMs));
  if (number !== previews || !current?.preview) return;
  const lines = await current.preview(values());
  if (number === previews) show(byId("change-preview"), ...lines);
}

/** @param {Change} change @param {Reply} reply */
function showOutcome(change, reply) {
  const outcome = byId("change-outcome");
  if (reply.status === 200) {
    current = null;
    previews++;
    for (const id of ["change-effect", "change-fields", "change-preview"]) show(byId(id));
    /** @type {string[]} */
    const notes = reply.body.notes ?? [];
    show(
      outcome,
      notice("good", change.outcome(reply.body)),
      ...notes.map((note) => notice("info", sentence(note))),
    );
    show(byId("cancel"), "Done");
    byId("cancel").focus();
    byId("confirm").hidden = true;
  } else if (reply.body.needs_force) {
    // A box to tick, because a second click or Enter could be a slip as well.
    const box = element("input", { id: "force", name: "force", type: "checkbox", required: true });
    const consent = element("label", { class: "consent" }, box, `I understand. ${change.verb} it anyway.`);
    show(outcome, notice("bad", problemOf(reply)), consent);
    box.focus();
  } else if (reply.status === 0) {
    show(
      outcome,
      notice("bad", "The limiter did not respond, so it is not known whether the change was made."),
    );
  } else {
    show(outcome, notice("bad", problemOf(reply)));
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const change = current;
  if (!change || isSending) return;
  isSending = true;
  form.ariaBusy = "true";
  const reply = await change.send(values());
  isSending = false;
  form.ariaBusy = "false";
  if (current === change) showOutcome(change, reply);
  refetch();
});

byId("change-fields").addEventListener("input", ({ target }) => {
  if (target instanceof HTMLInputElement && target.name === "reason") return;
  // Consent to one rule is not consent to another.
  show(byId("change-outcome"));
  updatePreview(TYPING_PAUSE_MS);
});

byId("cancel").addEventListener("click", () => dialog.close());

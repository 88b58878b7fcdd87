// Asks for this same page again with the key in a header, and shows the statement that comes back.

const form = document.querySelector("form");
const field = document.getElementById("key");
const message = document.getElementById("message");
const statement = document.getElementById("statement");

const UNAVAILABLE = "Usage cannot be read just now. Try again in a moment.";
const FAILURES = {
  400: "This key cannot be read. Check that you have copied all of it, and nothing else.",
  401: "This key is not valid. Check that you have copied all of it.",
  403: "Access is denied.",
  429: "Too many requests have come from your address. Try again in a moment.",
};

function headersFor(key) {
  // A header holds bytes, so the key goes as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const { header, scheme, pageHeader } = form.dataset;
  const headers = { accept: "text/html", [pageHeader]: bytes };
  if (scheme === "bearer") headers.authorization = `Bearer ${bytes}`;
  if (scheme === "basic") headers.authorization = `Basic ${btoa(`${bytes}:`)}`;
  if (header) headers[header] = bytes;
  return headers;
}

/** Returns the elements of the statement, or a sentence on why there is none. */
async function read(key) {
  try {
    const response = await fetch(location.origin + location.pathname, {
      headers: headersFor(key),
      cache: "no-store",
      // A redirect could take the key to another site.
      redirect: "error",
      signal: AbortSignal.timeout(20_000),
    });
    if (!response.ok) return { failure: FAILURES[response.status] ?? UNAVAILABLE };
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { elements: [...page.getElementById("statement").children] };
  } catch {
    return { failure: UNAVAILABLE };
  }
}

let latest = 0;
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const turn = ++latest;
  message.textContent = "Reading your usage…";
  const { elements = [], failure = "" } = await read(field.value.trim());
  if (turn !== latest) return;
  message.textContent = failure;
  statement.replaceChildren(...elements);
});

// The Back button must not bring the key back.
addEventListener("pagehide", () => form.reset());

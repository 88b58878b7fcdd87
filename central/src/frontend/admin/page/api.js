// Calls the admin API with this tab's token.

const TIMEOUT_MS = 8000;

/** `status` is 0 if no response came. @typedef {{status: number, body: any}} Reply */

export const token = () => sessionStorage.getItem("token");

/** What cannot go in a header is no token either. @param {string} text */
export const keepToken = (text) => sessionStorage.setItem("token", text.trim().replace(/[^!-~]/g, "?"));

export const forgetToken = () => sessionStorage.removeItem("token");

/** @param {string} path @param {Record<string, string | number>} [parameters] */
export const get = (path, parameters = {}) => call(withQuery(path, parameters), {});

/** @param {string} path @param {object} [body] */
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

/** @param {string} path @param {Record<string, string | number>} parameters */
export function withQuery(path, parameters) {
  return `${path}?${new URLSearchParams(Object.entries(parameters).map(([name, value]) => [name, `${value}`]))}`;
}

/** The API's reason for a failure, as a sentence. @param {Reply} reply */
export const problemOf = (reply) => sentence(reply.body.error ?? `the response had status ${reply.status}`);

/** @param {string} text */
export const sentence = (text) =>
  text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

/** @param {string} path @param {RequestInit} options @returns {Promise<Reply>} */
async function call(path, options) {
  const headers = { authorization: `Bearer ${token()}`, "content-type": "application/json" };
  try {
    const response = await fetch(`api/${path}`, {
      ...options,
      headers,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    return { status: response.status, body: await response.json() };
  } catch {
    return { status: 0, body: { error: "the limiter did not respond" } };
  }
}

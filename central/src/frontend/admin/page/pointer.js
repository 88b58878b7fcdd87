// Holds a refresh back while the pointer aims at a row or is pressed, so that rows do not move under it.

const AIMING_MS = 700;
const LONGEST_WAIT_MS = 4000;

let isPressed = false;
let aimedAt = -Infinity;

for (const type of /** @type {const} */ (["pointerdown", "pointermove", "pointerup", "pointercancel"])) {
  addEventListener(type, ({ buttons, target }) => {
    isPressed = buttons !== 0;
    if (target instanceof Element && target.closest("main tbody")) aimedAt = performance.now();
  });
}

export async function pointerAtRest() {
  const deadline = performance.now() + LONGEST_WAIT_MS;
  while (performance.now() < deadline && (isPressed || performance.now() - aimedAt < AIMING_MS)) {
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

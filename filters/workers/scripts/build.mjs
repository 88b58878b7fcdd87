import { execFileSync } from "node:child_process";
import { copyFileSync, existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

export const PACKAGE = dirname(dirname(fileURLToPath(import.meta.url)));

/**
 * The file that an environment variable names, or else the checkout's own build.
 * @param {string} variable
 * @param {string} name
 */
export function built(variable, name) {
  const given = process.env[variable];
  // npm moves into the package before it runs a script, and a relative path was not typed there.
  const path = given ? resolve(process.env.INIT_CWD ?? "", given) : join(PACKAGE, "../../dist", name);
  if (!existsSync(path)) throw new Error(`${path} is missing. Run \`make build\`, or set ${variable}`);
  return path;
}

/**
 * Writes the compiled host and the module into a folder.
 * @param {string} folder
 * @param {string[]} flags For the compiler.
 */
export function build(folder, flags = []) {
  const wasm = built("LEVEE_WASM", "levee.wasm");
  const compiler = join(
    dirname(createRequire(import.meta.url).resolve("typescript/package.json")),
    "bin/tsc",
  );
  const project = join(PACKAGE, "tsconfig.build.json");
  execFileSync(process.execPath, [compiler, "-p", project, "--outDir", folder, ...flags], {
    stdio: ["ignore", 2, 2],
  });
  copyFileSync(wasm, join(folder, "levee.wasm"));
}

import { copyFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { build, PACKAGE } from "./build.mjs";

const dist = join(PACKAGE, "dist");
rmSync(dist, { recursive: true, force: true });
build(dist);
copyFileSync(join(PACKAGE, "../../LICENSE"), join(PACKAGE, "LICENSE"));

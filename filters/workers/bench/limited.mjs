import { withLevee } from "levee-workers";
import policy from "./levee.json";

export default withLevee({ policy }, { fetch: () => new Response("hello") });

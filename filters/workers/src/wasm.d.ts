// Workers cannot compile WebAssembly while they run. An import gives it compiled.
declare module "*.wasm" {
  const module: WebAssembly.Module;
  export default module;
}

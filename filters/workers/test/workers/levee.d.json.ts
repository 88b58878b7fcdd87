// The rig gives each Worker its policy file under this name.
declare const policy: string | object;
export default policy;

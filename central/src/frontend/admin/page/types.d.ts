// What the admin API sends, as far as the page reads it. Times are Unix milliseconds.

type Operator = { name: string; role: "viewer" | "operator" };

type RuleTarget = { targets?: string[]; when?: string[] };
type Matched = { requests: number; of: number; seconds: number; is_exact: boolean };
type Rule = {
  id: string;
  kind: "block" | "throttle" | "override";
  target: string;
  policy: string | null;
  limit: string | null;
  expires_at: number;
  by: string;
  reason: string | null;
};

type AuditEntry = {
  at: number;
  by: string;
  action: string;
  target: string;
  details: string;
  reason: string | null;
};

type Outcomes<T> = { allowed: T; refused: T; shadow_refused: T; tagged: T };
type PolicyRow = { policy: string; tiers: string[] } & Outcomes<number>;
/** Requests in each bar. The first begins at `start`, and each is `step` milliseconds wide. */
type Chart = { start: number; step: number } & Outcomes<number[]>;

type Named = { client: string; rule_target: RuleTarget | null };
type ClientRow = Named & { policy: string | null; requests: number; is_estimate: boolean };
type SourceRow = {
  share: number;
  share_before: number | null;
  name: string;
  requests: number;
  is_exact: boolean;
  rule_target: RuleTarget | null;
};
type Rankings = { busiest: SourceRow[]; refused: SourceRow[] };
type MemberRow = {
  name: string;
  state: "serving" | "idle" | "silent" | "gone" | null;
  silent_seconds: number;
  has_same_file: boolean;
  table_percent: number | null;
  adaptive: { policy: string; limit: number; is_overloaded: boolean }[];
  problems: string[];
};

type Overview = {
  known_since: number;
  counted_since: number;
  compared_with: number | null;
  requests: number;
  refused_requests: number;
  denied: number;
  policies: PolicyRow[];
  busiest: ClientRow[];
  refused: ClientRow[];
  shadow_refused: ClientRow[];
  tagged: ClientRow[];
  networks: Rankings;
  user_agents: Rankings;
  paths: Rankings;
  blocks: (Named & { policy: string; blocked_seconds: number })[];
  near_quota: (Named & {
    policy: string;
    limit: number;
    remaining: number;
    is_money?: boolean;
    reset_seconds: number;
  })[];
  totals: Record<string, number | undefined>;
  full_lists: string[];
  proxies: MemberRow[];
  limiters: MemberRow[];
  problems: string[];
};

type Dashboard = { now: number; overview: Overview; charts: Chart[]; uncharted: string[] };

type UsageLine = {
  policy: string;
  tiers: string[];
  routes: string[];
  limit: number | null;
  burst: number;
  unit?: string;
  is_money?: boolean;
  window: string | null;
  used: number | null;
  remaining: number | null;
  reset_seconds: number | null;
  blocked_seconds: number | null;
  note: string | null;
};
type CounterLine = {
  policy: string;
  counter: string;
  used: number;
  remaining: number;
  is_money: boolean;
};
type UsageRow = {
  policy: string;
  period_start: string;
  period_end: string;
  used: number;
  limit: number | null;
  overage: number;
  is_money: boolean;
};
type Usage = {
  account: string | null;
  tier: string | null;
  access: "limited" | "exempt" | "denied";
  not_reset: string[];
  limits: UsageLine[];
  counters: CounterLine[];
  partly_listed: string[];
  history: UsageRow[];
};

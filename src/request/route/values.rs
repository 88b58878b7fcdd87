//! The values of the parts `path` and `path:NAME`.

use super::path;
use super::pattern::Pattern;
use super::script::Call;
use super::tree::Tree;
use crate::prelude::*;

/// Reads a request's path by one policy's routes.
///
/// Spellings that origins read alike give one value. A spelling on which they disagree gives a value
/// for each way of reading it, and a value may come more than once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PathReader {
    /// The most specific first. An empty list means all routes.
    routes: Vec<Pattern>,
    /// Holds positions in `routes`.
    tree: Tree<usize>,
}

impl PathReader {
    pub fn new(routes: &[Pattern]) -> PathReader {
        let mut routes = routes.to_vec();
        routes.sort_by_cached_key(|route| core::cmp::Reverse(route.specificity()));
        let mut tree = Tree::default();
        for (position, route) in routes.iter().enumerate() {
            tree.insert(&route.clean, position);
        }
        PathReader { routes, tree }
    }

    /// The values of `path`, of which there is at least one. `sent` has no query.
    pub fn paths(&self, sent: &[u8]) -> Vec<Vec<u8>> {
        clean_spellings(sent).into_iter().map(|clean| with_root(self.as_routed(clean))).collect()
    }

    /// The values of `path:NAME`.
    pub fn segments(&self, name: &str, sent: &[u8]) -> Vec<Vec<u8>> {
        let mut segments = Vec::new();
        for whole in &all_spellings(sent) {
            let call = Call::of(whole);
            let segment = self
                .segment(name, whole)
                .or_else(|| self.segment(name, &call.as_ref()?.without_front_controller()?))
                .or_else(|| self.segment(name, call.as_ref()?.script));
            segments.extend(segment);
        }
        segments
    }

    /// The route that a path falls under, which a log can show in place of the path.
    pub fn route(&self, sent: &[u8]) -> &str {
        let mut clean = Vec::new();
        path::clean(sent, &mut clean);
        self.closest_route(&clean).map_or("/*", |route| &route.text)
    }

    /// A client can invent any path info for a script that ignores it. So path info is dropped, unless
    /// the script is a front controller, or the routes cover the path only with its path info.
    fn as_routed(&self, clean: Vec<u8>) -> Vec<u8> {
        let Some(call) = Call::of(&clean) else { return clean };
        match call.without_front_controller() {
            Some(routed) if self.covers(&routed) || self.covers(&clean) => routed,
            _ if self.covers(call.script) => call.script.into(),
            _ => clean,
        }
    }

    fn segment(&self, name: &str, path: &[u8]) -> Option<Vec<u8>> {
        let position = self.closest_route(path)?.positions_of(name).next()?;
        path::segments(path).nth(position).map(Vec::from)
    }

    fn covers(&self, path: &[u8]) -> bool {
        self.routes.is_empty() || self.closest_route(path).is_some()
    }

    fn closest_route(&self, path: &[u8]) -> Option<&Pattern> {
        let mut closest = usize::MAX;
        self.tree.find(path, &mut |&position| closest = closest.min(position));
        self.routes.get(closest)
    }
}

/// Every path that an origin could take a request for, whatever a policy's routes are. Conditions are
/// compared with these.
pub fn every_path(sent: &[u8]) -> Vec<Vec<u8>> {
    let mut paths = Vec::new();
    for whole in all_spellings(sent) {
        if let Some(call) = Call::of(&whole) {
            paths.push(call.script.into());
            paths.extend(call.without_front_controller());
        }
        paths.push(with_root(whole));
    }
    paths
}

/// A path that a policy file has in a condition, in the form in which requests' paths are compared with it.
pub fn condition_path(written: &str) -> Result<Vec<u8>, &'static str> {
    Pattern::check_start_and_query(written)?;
    let mut clean = Vec::new();
    path::clean(written.as_bytes(), &mut clean);
    // Cleaning puts a slash before a leading star, where `*/admin` would then miss `/admin`.
    if written.starts_with('*') && !clean.is_empty() {
        clean.remove(0);
    }
    Ok(with_root(clean))
}

/// Cleaning leaves the root empty.
fn with_root(clean: Vec<u8>) -> Vec<u8> {
    if clean.is_empty() { b"/".into() } else { clean }
}

/// Express and Flask resolve no dots, so for them `/files/ann/../bob` is below `/files/ann`.
fn all_spellings(sent: &[u8]) -> Vec<Vec<u8>> {
    if path::is_clean(sent) {
        return vec![sent.into()];
    }
    let mut spellings = clean_spellings(sent);
    spellings.push(path::clean_in_place(sent));
    spellings
}

/// The path as each order of decoding, tidying and resolving leaves it.
fn clean_spellings(sent: &[u8]) -> Vec<Vec<u8>> {
    let spell = |clean: fn(&[u8], &mut Vec<u8>), path: &[u8]| {
        let mut spelled = Vec::new();
        clean(path, &mut spelled);
        spelled
    };
    let mut spellings = vec![spell(path::clean, sent)];
    if path::is_ambiguous(sent) {
        let resolved = path::resolve_dots(sent);
        spellings.push(spell(path::clean, &resolved));
        spellings.push(spell(path::clean_each_segment, &resolved));
    }
    spellings
}

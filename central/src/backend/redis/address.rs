//! What a `redis://` URL says. No message quotes it, since it may hold a password.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisResult,
    TlsCertificates,
};

use super::node::Node;

const FORMS: &str = "expected redis://[USER:PASSWORD@]HOST[:PORT][/DB], or redis+sentinel://HOST[:PORT],.../NAME[/DB], \
    with rediss for TLS, and any of ?prefix=NAME&ca=FILE&cert=FILE&key=FILE&sentinel_user=NAME. Percent-encode a password's punctuation";

pub type Host = (String, u16);

/// Passwords that are kept out of the URL.
#[derive(Default)]
pub struct Passwords {
    pub server: Option<String>,
    pub sentinel: Option<String>,
}

#[derive(Clone)]
pub struct Address {
    /// The server, some nodes of a cluster, or the sentinels.
    pub(super) seeds: Vec<Host>,
    /// The name that the sentinels know the primary by.
    pub(super) service: Option<String>,
    /// Starts every key. It has no braces, which would pick a cluster's slot.
    pub(super) prefix: String,
    login: RedisConnectionInfo,
    sentinel_login: RedisConnectionInfo,
    tls: Option<TlsCertificates>,
}

impl Address {
    pub fn parse(url: &str, passwords: Passwords) -> Result<Address, String> {
        let decoded = |text: &str| {
            percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| FORMS)
        };
        let (scheme, rest) = url.trim().split_once("://").ok_or(FORMS)?;
        let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
        let (scheme, has_sentinels) =
            scheme.strip_suffix("+sentinel").map_or((&*scheme, false), |rest| (rest, true));
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut path = rest.split('/').filter(|part| !part.is_empty());
        let default_port = if has_sentinels { 26_379 } else { 6_379 };
        let seeds = path.next().ok_or(FORMS)?.split(',').map(|text| host(text, default_port));
        let service = has_sentinels.then(|| decoded(path.next().ok_or(FORMS)?)).transpose()?;
        let database = path.next().map_or(Ok(0), str::parse).map_err(|_| FORMS)?;
        if path.next().is_some() || !["redis", "rediss"].contains(&scheme) {
            return Err(FORMS.into());
        }

        let (mut prefix, mut files) = ("levee".to_owned(), [None, None, None]);
        let mut sentinel_user = None;
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').ok_or(FORMS)?;
            match ["ca", "cert", "key"].iter().position(|known| *known == name) {
                Some(_) if scheme != "rediss" => {
                    return Err(format!("{name} needs TLS; write rediss://"));
                }
                Some(index) => {
                    let file = std::fs::read(decoded(value)?);
                    files[index] = Some(
                        file.map_err(|error| format!("cannot read the file in {name}: {error}"))?,
                    );
                }
                None if name == "prefix" => prefix = decoded(value)?,
                None if name == "sentinel_user" => sentinel_user = Some(decoded(value)?),
                None => return Err(FORMS.into()),
            }
        }
        if prefix.is_empty()
            || !prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
        {
            return Err(
                "a prefix may hold only letters, digits, \"_\", \"-\", \".\" and \":\"".into()
            );
        }
        let [root_cert, client_cert, client_key] = files;
        if client_cert.is_some() != client_key.is_some() {
            return Err("cert and key go together".into());
        }
        let client_tls = client_cert
            .zip(client_key)
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });

        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let password =
            Some(decoded(password)?).filter(|password| !password.is_empty()).or(passwords.server);
        if password.is_none() && !user.is_empty() {
            return Err("it names a user and no password; write redis://:PASSWORD@HOST, or set LEVEE_REDIS_PASSWORD".into());
        }
        if sentinel_user.is_some() && (!has_sentinels || passwords.sentinel.is_none()) {
            return Err(
                "sentinel_user needs a redis+sentinel:// URL, and LEVEE_SENTINEL_PASSWORD".into()
            );
        }
        let with_password = |password: Option<String>| {
            password
                .into_iter()
                .fold(RedisConnectionInfo::default(), RedisConnectionInfo::set_password)
        };
        let user = Some(decoded(user)?).filter(|user| !user.is_empty());
        Ok(Address {
            seeds: seeds.collect::<Option<_>>().ok_or(FORMS)?,
            service,
            prefix,
            login: user
                .into_iter()
                .fold(with_password(password).set_db(database), RedisConnectionInfo::set_username),
            sentinel_login: sentinel_user
                .into_iter()
                .fold(with_password(passwords.sentinel), RedisConnectionInfo::set_username),
            tls: (scheme == "rediss").then_some(TlsCertificates { client_tls, root_cert }),
        })
    }

    /// For a server that the URL names.
    pub(super) fn seed(&self, host: &Host) -> RedisResult<Node> {
        let client = self.client(host.clone(), self.service.is_some())?;
        Ok(Node::new(host.clone(), None, vec![client]))
    }

    /// For a server that a cluster or a sentinel has named, often by an address that is in no
    /// certificate. Its certificate may be for the host name that it announces, for a host of the
    /// URL, or for that address.
    pub(super) fn discovered(&self, host: &Host, hostname: Option<&str>) -> RedisResult<Node> {
        let (endpoint, port) = (&*host.0, host.1);
        let mut names: Vec<&str> = Vec::new();
        if self.tls.is_some() {
            let is_name = endpoint.parse::<IpAddr>().is_err();
            names.extend(if is_name { Some(endpoint) } else { hostname });
            names.extend(self.seeds.iter().map(|(name, _)| &**name));
        }
        if !names.contains(&endpoint) {
            names.push(endpoint);
        }
        let clients = names.into_iter().map(|name| self.client((name.into(), port), false));
        let clients = clients.collect::<RedisResult<_>>()?;
        Ok(Node::new(host.clone(), hostname.map(String::from), clients))
    }

    fn client(&self, (host, port): Host, is_sentinel: bool) -> RedisResult<Client> {
        let login = if is_sentinel { &self.sentinel_login } else { &self.login };
        let info = |address: ConnectionAddr| -> RedisResult<_> {
            let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
            Ok(address
                .into_connection_info()?
                .set_redis_settings(login.clone())
                .set_tcp_settings(tcp))
        };
        match &self.tls {
            None => Client::open(info(ConnectionAddr::Tcp(host, port))?),
            Some(tls) => {
                // The client takes the process's provider. It is no error if one is there already.
                let _ = std::sync::Arc::unwrap_or_clone(crate::cryptography()).install_default();
                let address =
                    ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None };
                Client::build_with_tls(info(address)?, tls.clone())
            }
        }
    }
}

fn host(text: &str, default_port: u16) -> Option<Host> {
    let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((name, port)) => (name, port.parse().ok()?),
        None => (text, default_port),
    };
    Some((name.trim_matches(['[', ']']).to_owned(), port)).filter(|(name, _)| !name.is_empty())
}

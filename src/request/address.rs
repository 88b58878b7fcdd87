//! IP addresses, as hosts and proxies write them, and sets of networks.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::prelude::*;
use crate::sort::sort;

/// The well-known NAT64 prefix, 64:ff9b::/96.
const NAT64: u128 = 0x0064_ff9b << 96;

/// Gives IPv4-mapped and NAT64 addresses as the IPv4 address that they stand for.
pub fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 >> 32 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// The IPv4 address behind a 6to4 or Teredo address, whose holder has thousands of /64s. Nothing
/// proves that a packet came from there, so this serves for counting and never for trust.
fn tunnel_end(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0x2002, ..] => Ipv4Addr::from_bits((v6.to_bits() >> 80) as u32).into(),
        [0x2001, 0, ..] => Ipv4Addr::from_bits(!(v6.to_bits() as u32)).into(),
        _ => address,
    }
}

/// Reads `ip:port` where even an IPv6 address has no brackets.
pub fn parse_before_port(text: &[u8]) -> Option<IpAddr> {
    let (address, port) = str::from_utf8(text).ok()?.rsplit_once(':')?;
    port.parse::<u16>().ok()?;
    address.parse().ok().map(canonical)
}

/// Reads `ip`, `ip:port`, `[ipv6]` or `[ipv6]:port`.
pub fn parse(text: &[u8]) -> Option<(IpAddr, Option<u16>)> {
    parse_ipv4_with_port(text).or_else(|| parse_any(text))
}

/// The form of nearly every request. Inside a proxy the caches are cold each time, and the standard
/// parser's size then costs more than the whole decision.
fn parse_ipv4_with_port(text: &[u8]) -> Option<(IpAddr, Option<u16>)> {
    let (mut bits, mut number, mut digits, mut octets) = (0, 0, 0, 0);
    for &byte in text {
        match (byte, octets) {
            (b'0'..=b'9', _) if digits == 0 || (1..10_000).contains(&number) => {
                (number, digits) = (number * 10 + u32::from(byte - b'0'), digits + 1);
            }
            (b'.', 0..=2) | (b':', 3) if digits > 0 && number < 256 => {
                (bits, number, digits, octets) = (bits << 8 | number, 0, 0, octets + 1);
            }
            _ => return None,
        }
    }
    let port = u16::try_from(number).ok().filter(|_| octets == 4 && digits > 0)?;
    Some((Ipv4Addr::from_bits(bits).into(), Some(port)))
}

fn parse_any(text: &[u8]) -> Option<(IpAddr, Option<u16>)> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some((canonical(socket.ip()), Some(socket.port())));
    }
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    Some((canonical(bare.parse().ok()?), None))
}

/// Whether a peer at this address is likely to be part of the operator's own network.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_shared_address_space = v4.to_bits() >> 22 == 0x6440_0000 >> 22;
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_shared_address_space
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// How many leading bits of an address name one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefixes {
    pub ipv4: u8,
    pub ipv6: u8,
}

impl Default for Prefixes {
    fn default() -> Prefixes {
        Prefixes { ipv4: 32, ipv6: 64 }
    }
}

impl Prefixes {
    /// The first address of the client's network.
    pub fn mask(self, address: IpAddr) -> IpAddr {
        match tunnel_end(address) {
            IpAddr::V4(v4) => {
                Ipv4Addr::from_bits(v4.to_bits() & !u32::MAX.unbounded_shr(self.ipv4.into())).into()
            }
            IpAddr::V6(v6) => {
                Ipv6Addr::from_bits(v6.to_bits() & !u128::MAX.unbounded_shr(self.ipv6.into()))
                    .into()
            }
        }
    }

    pub fn group(self, address: IpAddr) -> IpNet {
        let first = self.mask(address);
        let length = if first.is_ipv4() { self.ipv4 } else { self.ipv6 };
        IpNet::new(first, length).unwrap_or(first.into())
    }
}

/// A set of networks, searched in logarithmic time.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    /// Sorted, and none lies inside another.
    disjoint: Vec<IpNet>,
}

impl Networks {
    pub fn new(mut networks: Vec<IpNet>) -> Networks {
        // This order puts a network right before the ones inside it.
        sort(&mut networks);
        networks.dedup_by(|later, earlier| earlier.contains(&*later));
        Networks { disjoint: networks }
    }

    pub fn as_slice(&self) -> &[IpNet] {
        &self.disjoint
    }

    pub fn is_empty(&self) -> bool {
        self.disjoint.is_empty()
    }

    /// Whether an address, or a whole network, lies in the set.
    pub fn contains(&self, inner: impl Into<IpNet>) -> bool {
        let inner = inner.into();
        let after = self.disjoint.partition_point(|network| network.addr() <= inner.addr());
        let candidate = after.checked_sub(1).and_then(|index| self.disjoint.get(index));
        candidate.is_some_and(|network| network.contains(&inner))
    }
}

//! Who sends which request, by its number in the run.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const PAGES: [&str; 10] = [
    "GET /",
    "GET /products/#",
    "GET /products/#/reviews?page=2&sort=newest",
    "GET /static/js/app.#.js",
    "GET /static/img/Photo%20#.png",
    "GET /api/v1/search?q=term#",
    "GET /api/v1/orders/#",
    "DELETE /api/v1/cart/items/#",
    "GET /API/v2//users/#/",
    "POST /login",
];

const BROWSER: &str = "user-agent: Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0\r\n\
    accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8\r\n\
    accept-language: en-GB,en;q=0.5\r\naccept-encoding: gzip, deflate, br, zstd\r\n\
    referer: https://www.example.com/products?page=3\r\nsec-fetch-dest: document\r\n\
    sec-fetch-mode: navigate\r\nsec-fetch-site: same-origin\r\npriority: u=0, i";

#[derive(Clone, Copy)]
pub struct Traffic {
    clients: u32,
    /// With none, requests carry no API key.
    keys: u32,
    /// What every answer must be, so that a filter which did nothing shows.
    pub status: u16,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Even,
    Mixed,
    /// A target and a JSON body.
    Post(&'static str, &'static str),
}

impl Traffic {
    /// One small request, from each client and key in turn.
    pub fn even(clients: u32, keys: u32, status: u16) -> Traffic {
        Traffic { clients, keys, status, kind: Kind::Even }
    }

    /// A browser's requests for many pages. A third of the clients have IPv6, and a few clients and keys send most.
    pub fn mixed(clients: u32, keys: u32) -> Traffic {
        Traffic { clients, keys, status: 200, kind: Kind::Mixed }
    }

    /// The same JSON body from each client in turn.
    pub fn posts(clients: u32, target: &'static str, body: String) -> Traffic {
        Traffic { clients, keys: 0, status: 200, kind: Kind::Post(target, body.leak()) }
    }

    pub fn write(&self, number: u32, out: &mut Vec<u8>) {
        let (client, key) = match self.kind {
            Kind::Even => self.start_even(number, out),
            Kind::Mixed => self.start_mixed(number, out),
            Kind::Post(target, body) => {
                write!(out, "POST {target} HTTP/1.1\r\ncontent-type: application/json\r\n")
                    .unwrap();
                write!(out, "content-length: {}\r\n", body.len()).unwrap();
                (Ipv4Addr::from_bits(0x2000_0000 + number % self.clients).into(), 0)
            }
        };
        write!(out, "host: api.example.com\r\nx-forwarded-for: {client}\r\n").unwrap();
        if self.keys > 0 {
            write!(out, "x-api-key: {}\r\n", api_key(key)).unwrap();
        }
        out.extend(b"\r\n");
        if let Kind::Post(_, body) = self.kind {
            out.extend(body.bytes());
        }
    }

    fn start_even(&self, number: u32, out: &mut Vec<u8>) -> (IpAddr, u32) {
        // A large prime stride visits every client and key once before any comes again.
        let pick =
            |among: u32| (u64::from(number) * 2_147_483_647 % u64::from(among.max(1))) as u32;
        let head = "user-agent: levee-bench\r\naccept: */*";
        write!(out, "GET /api/v1/search?q={number} HTTP/1.1\r\n{head}\r\n").unwrap();
        (Ipv4Addr::from_bits(0x2000_0000 + pick(self.clients)).into(), pick(self.keys))
    }

    fn start_mixed(&self, number: u32, out: &mut Vec<u8>) -> (IpAddr, u32) {
        let mut random = rand_pcg::Pcg32::seed_from_u64(number.into());
        // Close to Zipf's law: each tenfold range of ranks sends as much as any other.
        let [client, key] = [self.clients, self.keys]
            .map(|among| f64::from(among.max(1)).powf(random.random()) as u32 - 1);
        let page = PAGES.choose(&mut random).unwrap().replace('#', &number.to_string());
        let consent = "x".repeat(random.random_range(50..900));
        write!(out, "{page} HTTP/1.1\r\n{BROWSER}\r\n").unwrap();
        write!(out, "cookie: consent={consent}; session={client:032x}; theme=dark\r\n").unwrap();
        let address = match client % 3 {
            0 => Ipv6Addr::from_bits(
                (0x2001_0db8 << 32 | u128::from(client)) << 64 | 0xa1b2_c3d4_e5f6,
            )
            .into(),
            _ => Ipv4Addr::from_bits(0x2000_0000 + 97 * client).into(),
        };
        (address, key)
    }
}

pub fn api_key(number: u32) -> String {
    format!("key-{number:028}")
}

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use http::uri::Authority;

/// Where a driver listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Unix(PathBuf),
    Loopback(SocketAddr),
    /// A host that is not loopback, or any host written with `https://`.
    Tls(Authority),
}

impl Address {
    pub fn needs_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = text.strip_prefix("unix://").or(text.strip_prefix("unix:")).unwrap_or(text);
        if path.starts_with('/') {
            return Ok(Self::Unix(path.into()));
        }
        let secured = text.strip_prefix("https://");
        let authority = secured.unwrap_or(text).parse::<Authority>().ok();
        let usable = authority.filter(|authority| !authority.host().is_empty() && !authority.as_str().contains('@'));
        let Some((port, authority)) = usable.and_then(|authority| Some((authority.port_u16()?, authority))) else {
            return Err(format!("{text:?} is not an address such as 127.0.0.1:7070 or unix:///run/driver.sock"));
        };
        let ip = match authority.host() {
            // `localhost` is not looked up, so that DNS cannot decide what counts as local.
            "localhost" => Some(IpAddr::from(Ipv4Addr::LOCALHOST)),
            host => host.trim_matches(['[', ']']).parse().ok(),
        };
        Ok(match ip {
            Some(ip) if ip.is_loopback() && secured.is_none() => Self::Loopback(SocketAddr::new(ip, port)),
            _ => Self::Tls(authority),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
            Self::Loopback(address) => address.fmt(f),
            Self::Tls(authority) => write!(f, "https://{authority}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_accepted_prints_as_the_same_address() {
        let pieces = ["", "unix:", "https://", "/", "localhost", "127.0.0.1", "[::1]", "a", ":", ":1", "@", "é", " "];
        let texts = itertools::iproduct!(pieces, pieces, pieces, pieces).map(|(a, b, c, d)| [a, b, c, d].concat());
        let accepted: Vec<Address> = texts.filter_map(|text| text.parse().ok()).collect();
        assert!(accepted.iter().any(Address::needs_tls));
        for address in accepted {
            assert_eq!(address.to_string().parse(), Ok(address));
        }
    }

    #[test]
    fn addresses_read_and_print_back() {
        for (text, printed) in [
            ("localhost:7070", "127.0.0.1:7070"),
            ("[::1]:7070", "[::1]:7070"),
            ("unix:/run/a.sock", "unix:///run/a.sock"),
            ("driver.invalid:443", "https://driver.invalid:443"),
            ("https://localhost:1", "https://localhost:1"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), printed);
            assert_eq!(printed.parse::<Address>(), text.parse());
        }
        for text in
            ["", "127.0.0.1", ":1", "127.0.0.1:99999", "127.0.0.1:1@driver.invalid:1", "127.0.0.1:1/a", "unix:a"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}

//! A host, in the one form that is matched, logged and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    /// Lower-case ASCII labels, without a final dot.
    Name(String),
    /// IPv4 is never in its IPv6 form.
    Address(IpAddr),
}

impl Host {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        if text.len() > 1024 || text.contains(|c: char| c.is_control() || c.is_whitespace()) {
            return Err("it is too long, or has a space or a control character");
        }
        let bare = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<Ipv6Addr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let ascii = idna::domain_to_ascii(text).map_err(|_| "it is not a valid international name")?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err("it is not a host name");
        }
        // A resolver would read `0x7f.1` and `2130706433` as addresses.
        match name.rsplit('.').next() {
            Some(last) if last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()) => {
                Err("it is an address in an ambiguous form")
            }
            _ => Ok(Self::Name(name.to_owned())),
        }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }

    /// Without the brackets of an IPv6 address, as TLS and certificates name it.
    pub(crate) fn bare(&self) -> String {
        self.to_string().replace(['[', ']'], "")
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// Where a guest wants to go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn spellings_of_one_host_are_one_value() {
        let same = [
            ("Example.COM.", "example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("ｅxample。com", "example.com"),
            ("[::FFFF:10.0.0.1]", "10.0.0.1"),
            ("10.0.0.1.", "10.0.0.1"),
            ("[0:0::1]", "[::1]"),
        ];
        for (text, normal) in same {
            assert_eq!(Host::parse(text).unwrap().to_string(), normal);
        }
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused() {
        let bad = [
            "",
            ".",
            "a..b",
            "a.com..",
            "a\0.example.com",
            "a b",
            "a@b",
            "a/b",
            "a%2eb",
            "0x7f.1",
            "2130706433",
            "127.1",
            "010.0.0.1",
            "[a]",
        ];
        for text in bad {
            assert!(Host::parse(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #[test]
        fn a_parsed_host_is_plain_and_parses_to_itself(text in r"(?s).{0,30}|[a-cA-C0-9x.:\[\]%ü。-]{0,16}") {
            if let Ok(host) = Host::parse(&text) {
                let shown = host.to_string();
                prop_assert!(shown.bytes().all(|byte| byte.is_ascii_lowercase() || b"0123456789.-_:[]".contains(&byte)));
                prop_assert_eq!(Host::parse(&shown), Ok(host));
            }
        }

        #[test]
        fn case_and_a_final_dot_make_no_difference(name in "([a-w][a-z0-9]{0,8}\\.){1,3}[a-w]{2,5}") {
            prop_assert_eq!(Host::parse(&format!("{}.", name.to_uppercase())), Ok(Host::Name(name)));
        }

        #[test]
        fn a_control_byte_anywhere_is_refused(before in "[a-z.]{0,9}", byte in "[\\x00-\\x20\\x7f]", after in "[a-z.]{0,9}") {
            prop_assert!(Host::parse(&[before, byte, after].concat()).is_err());
        }
    }
}

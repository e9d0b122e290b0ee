//! The answer of `ssh -G`, and whether built-in SSH can do all that it asks.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use russh::{cipher, kex, keys::Algorithm};

use super::outline::Outline;
use super::pattern;

/// Settings that we obey, or that make no difference to one command that logs in with a key to a
/// host whose key is known.
const UNDERSTOOD: &str = "addkeystoagent addressfamily batchmode canonicaldomains canonicalizefallbacklocal \
    canonicalizemaxdots canonicalizepermittedcnames casignaturealgorithms certificatefile \
    challengeresponseauthentication checkhostip ciphers clearallforwardings compression connecttimeout \
    controlmaster controlpersist enableescapecommandline enablesshkeysign escapechar exitonforwardfailure \
    fingerprinthash forwardx11 forwardx11timeout forwardx11trusted gatewayports globalknownhostsfile \
    gssapiauthentication gssapikexalgorithms gssapikeyexchange gssapirenewalforcesrekey gssapitrustdns \
    hashknownhosts host hostbasedacceptedalgorithms hostbasedkeytypes hostkeyalgorithms hostkeyalias hostname \
    identitiesonly identityagent identityfile ignoreunknown ipqos kbdinteractiveauthentication kexalgorithms \
    loglevel logverbose macs nohostauthenticationforlocalhost numberofpasswordprompts obscurekeystroketiming \
    passwordauthentication permitlocalcommand permitremoteopen port preferredauthentications proxyusefdpass \
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes rekeylimit requesttty requiredrsasize securitykeyprovider \
    sendenv serveralivecountmax serveraliveinterval setenv streamlocalbindmask streamlocalbindunlink \
    stricthostkeychecking syslogfacility tcpkeepalive tunneldevice updatehostkeys user userknownhostsfile \
    verifyhostkeydns visualhostkey xauthlocation";

/// Settings that must be absent, or have this value.
const REQUIRED: [(&str, &str); 15] = [
    ("canonicalizehostname", "false"),
    ("connectionattempts", "1"),
    ("controlpath", "none"),
    ("forkafterauthentication", "no"),
    ("forwardagent", "no"),
    ("gssapidelegatecredentials", "no"),
    ("hostbasedauthentication", "no"),
    ("knownhostscommand", "none"),
    ("proxycommand", "none"),
    ("proxyjump", "none"),
    ("pubkeyauthentication", "true"),
    ("revokedhostkeys", "none"),
    ("sessiontype", "default"),
    ("stdinnull", "no"),
    ("tunnel", "false"),
];

/// Part of the default `KexAlgorithms` of every OpenSSH since 7.4. A list without it was set by the user or the site.
const DEFAULT_KEX: &str =
    "curve25519-sha256,curve25519-sha256@libssh.org,ecdh-sha2-nistp256,ecdh-sha2-nistp384,ecdh-sha2-nistp521";

pub struct Settings {
    pub hostname: String,
    pub port: u16,
    /// Keywords in lower case, and their values. Some keywords repeat.
    lines: Vec<(String, String)>,
    /// No file sets `Ciphers`, so we are free to reorder them.
    has_default_ciphers: bool,
}

impl Settings {
    /// The error says what only the system's `ssh` can do.
    pub fn parse(answer: &str, files: &Outline) -> Result<Self, String> {
        let lines = answer.lines().filter_map(|line| line.split_once(' '));
        let lines: Vec<_> = lines.map(|(keyword, value)| (keyword.to_ascii_lowercase(), value.to_owned())).collect();
        for (keyword, value) in &lines {
            let usable = match REQUIRED.iter().find(|(required, _)| required == keyword) {
                Some((_, "true")) if value == "yes" => true,
                Some((_, required)) => value == required,
                // A keyword that is newer than this list has its default, unless a file sets it.
                None => UNDERSTOOD.split_whitespace().any(|known| known == keyword) || !files.mentions(keyword),
            };
            let is_path = keyword.ends_with("file") || keyword == "identityagent";
            if !usable || is_path && value.contains(['%', '$']) {
                return Err(format!("the configuration has `{keyword} {value}`"));
            }
        }
        let has_default_ciphers = !files.mentions("ciphers");
        let mut settings = Self { hostname: String::new(), port: 0, lines, has_default_ciphers };
        settings.hostname = settings.one("hostname").ok_or("ssh -G names no host")?.into();
        settings.port = settings.number("port").ok_or("ssh -G names no port")?;
        if settings.one("preferredauthentications").is_some_and(|methods| !methods.contains("publickey")) {
            return Err("PreferredAuthentications leaves out keys".into());
        }
        let first = settings.list("kexalgorithms").next().unwrap_or_default();
        let chosen = |list: &str| !list.contains(DEFAULT_KEX) || files.mentions_with("kexalgorithms", first);
        let chosen = settings.one("kexalgorithms").is_some_and(chosen);
        if chosen && kex::Name::try_from(first).is_err() {
            return Err(format!("KexAlgorithms prefers {first}"));
        }
        Ok(settings)
    }

    /// The host's name, its port and the files of keys, as `ssh` has them when no configuration changes them.
    pub fn usual(host: &str) -> Self {
        let lines = [
            ("userknownhostsfile", "~/.ssh/known_hosts"),
            ("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
            ("identityfile", "~/.ssh/id_rsa"),
            ("identityfile", "~/.ssh/id_ecdsa"),
            ("identityfile", "~/.ssh/id_ed25519"),
        ];
        let lines = lines.map(|(keyword, value)| (keyword.into(), value.into())).into();
        Self { hostname: host.into(), port: 22, lines, has_default_ciphers: true }
    }

    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &str> {
        self.lines.iter().filter(move |(name, _)| name == keyword).map(|(_, value)| value.as_str())
    }

    pub fn one(&self, keyword: &'static str) -> Option<&str> {
        self.all(keyword).next()
    }

    pub fn list(&self, keyword: &'static str) -> impl Iterator<Item = &str> {
        self.all(keyword).flat_map(|list| list.split(','))
    }

    pub fn is_on(&self, keyword: &'static str) -> bool {
        matches!(self.one(keyword), Some("yes" | "true"))
    }

    pub fn number<T: std::str::FromStr>(&self, keyword: &'static str) -> Option<T> {
        self.one(keyword)?.parse().ok()
    }

    pub fn seconds(&self, keyword: &'static str) -> Option<Duration> {
        self.number::<u32>(keyword).filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn known_hosts_files(&self) -> impl Iterator<Item = PathBuf> {
        let lists = self.all("userknownhostsfile").chain(self.all("globalknownhostsfile"));
        lists.flat_map(str::split_whitespace).filter(|&file| file != "none").map(expand_home)
    }

    /// The variables that `SendEnv` and `SetEnv` pass to the host.
    pub fn environment(&self) -> Vec<(String, String)> {
        let ours =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let sent = ours.filter(|(name, _)| self.all("sendenv").any(|wanted| pattern::matches(wanted, name)));
        let set = self.all("setenv").filter_map(|pair| pair.split_once('='));
        sent.chain(set.map(|(name, value)| (name.into(), value.into()))).collect()
    }

    /// The configured algorithms that we have, in the configured order. Of host keys, only those are
    /// asked for that we could trust: `trusted_types`, and certificates if there is an `authority`.
    pub fn client_config(&self, trusted_types: &[&str], authority: bool) -> russh::client::Config {
        let mut config = russh::client::Config::default();
        let extensions = [kex::EXTENSION_SUPPORT_AS_CLIENT, kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT];
        let preferred = &mut config.preferred;
        preferred.kex = self.list("kexalgorithms").filter_map(|name| name.try_into().ok()).chain(extensions).collect();
        preferred.cipher = self.list("ciphers").filter_map(|name| name.try_into().ok()).collect();
        if self.has_default_ciphers && has_aes_instructions() {
            // OpenSSH's first choice, ChaCha20, limits how fast ranks can print.
            preferred.cipher.to_mut().sort_by_key(|name| *name != cipher::AES_128_GCM);
        }
        preferred.mac = self.list("macs").filter_map(|name| name.try_into().ok()).collect();

        let ours = russh::Preferred::DEFAULT.key;
        let host_keys = |named: &dyn Fn(&Algorithm, &str) -> bool| {
            let find = |name| ours.iter().find(|algorithm| named(algorithm, name)).cloned();
            self.list("hostkeyalgorithms").filter_map(find).collect()
        };
        preferred.key = host_keys(&|algorithm, name| {
            let key_type = if algorithm.clone().is_rsa() { "ssh-rsa" } else { name };
            algorithm.as_str() == name && trusted_types.contains(&key_type)
        });
        preferred.host_key_certificates =
            host_keys(&|algorithm, name| authority && algorithm.to_certificate_type() == name);

        config.keepalive_interval = self.seconds("serveraliveinterval");
        config.keepalive_max = self.number("serveralivecountmax").unwrap_or(config.keepalive_max);
        let mut rekey = self.all("rekeylimit").flat_map(str::split_whitespace).map(|limit| limit.parse::<usize>());
        if let Some(Ok(bytes @ 1..)) = rekey.next() {
            config.limits.rekey_read_limit = config.limits.rekey_read_limit.min(bytes);
            config.limits.rekey_write_limit = config.limits.rekey_write_limit.min(bytes);
        }
        if let Some(Ok(seconds @ 1..)) = rekey.next() {
            config.limits.rekey_time_limit = Duration::from_secs(seconds as u64);
        }
        config
    }
}

/// Without these instructions, AES is slower than ChaCha20.
fn has_aes_instructions() -> bool {
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as has;
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as has;
    has!("aes")
}

/// The home directory as `ssh` sees it, which is not `$HOME`.
pub fn home() -> Option<&'static Path> {
    static HOME: OnceLock<Option<PathBuf>> = OnceLock::new();
    HOME.get_or_init(|| Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir)).as_deref()
}

pub fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(home()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, file: &str) -> Result<Settings, String> {
        let mut files = Outline::default();
        files.add_file(file);
        Settings::parse(&format!("hostname a\nport 22\n{line}\n"), &files)
    }

    #[test]
    fn what_we_lack_is_left_to_ssh() {
        for line in [
            "proxyjump gate",
            "controlpath /tmp/x",
            "forwardagent yes",
            "hostbasedauthentication yes",
            "gssapidelegatecredentials yes",
            "localforward 80 [a]:80",
            "identityfile ~/.ssh/%h",
            "preferredauthentications gssapi-with-mic",
            "kexalgorithms sntrup761x25519-sha512,curve25519-sha256",
            "inventedlater yes",
        ] {
            assert!(parse(line, line).is_err(), "{line}");
        }
        for line in ["gssapiauthentication yes", "forwardagent no", "pubkeyauthentication yes", "compression yes"] {
            assert!(parse(line, line).is_ok(), "{line}");
        }
        assert!(parse("inventedlater yes", "User a").is_ok());
    }

    #[test]
    fn a_key_exchange_that_we_lack_is_skipped_only_if_no_one_asked_for_it() {
        let answer = format!("kexalgorithms sntrup761x25519-sha512,{DEFAULT_KEX}");
        assert!(parse(&answer, "Host switch\n KexAlgorithms +diffie-hellman-group1-sha1").is_ok());
        assert!(parse(&answer, "KexAlgorithms ^sntrup761x25519-sha512").is_err());
    }

    #[test]
    fn the_quicker_cipher_comes_first_only_if_no_one_chose_their_order() {
        let line = "ciphers chacha20-poly1305@openssh.com,aes128-ctr,aes128-gcm@openssh.com";
        let first = |line, file| parse(line, file).unwrap().client_config(&[], false).preferred.cipher[0];
        assert_eq!(first(line, "") == cipher::AES_128_GCM, has_aes_instructions());
        assert_eq!(first(line, line), cipher::CHACHA20_POLY1305);
        assert_eq!(first("ciphers aes256-ctr", ""), cipher::AES_256_CTR);
    }

    #[test]
    fn key_exchanges_are_those_configured_in_their_order() {
        let offered = |list: &str| {
            let config = parse(&format!("kexalgorithms {list}"), "").unwrap().client_config(&[], false);
            config.preferred.kex.iter().map(|name| name.as_ref().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(
            offered("ecdh-sha2-nistp384,diffie-hellman-group14-sha256,curve25519-sha256"),
            ["ecdh-sha2-nistp384", "curve25519-sha256", "ext-info-c", "kex-strict-c-v00@openssh.com"]
        );
        assert_eq!(offered(&format!("sntrup761x25519-sha512,{DEFAULT_KEX}"))[0], "curve25519-sha256");
    }
}

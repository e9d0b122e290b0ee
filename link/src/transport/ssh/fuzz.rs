//! Fuzz targets for OpenSSH's files and answers.

use rankrun_fuzz::run;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;

use super::known_hosts::{Files, Trust};
use super::outline::Outline;
use super::settings::Settings;

#[test]
fn known_hosts() {
    let key = |seed| PrivateKey::from(Ed25519Keypair::from_seed(&[seed; 32])).public_key().clone();
    let (listed, unlisted) = (key(1).to_openssh().unwrap(), key(2).into());
    let samples = [
        format!("# comment\nnode1,10.0.0.1 {listed} ann@login\n[node1]:2222 {listed}\n"),
        format!("@cert-authority n*e?,!node2 {listed}\n@revoked * {listed}\n"),
        format!("|1|AAAAAAAAAAAAAAAAAAAAAAAAAAA=|AAAAAAAAAAAAAAAAAAAAAAAAAAA= {listed}\n"),
    ];
    run(samples, |input| {
        let known = Files::default().look_up([input.path.into()].into_iter(), "node1", 2222);
        assert_eq!(known.check(&unlisted, "node1", &[]), Trust::Untrusted);
        (known.key_types(), known.has_authority())
    });
}

#[test]
fn configuration_files() {
    let samples = [
        "Include /etc/ssh/ssh_config.d/*.conf\nHost node? !node3\n\tUser ann\nHost=far\n ProxyJump = gate\n",
        "# comment\nMatch final all\n IdentityFile ~/.ssh/%h\nHost \"a b\"\n Port 2222\nMatch exec true\n",
    ];
    run(samples, |input| {
        let mut outline = Outline::default();
        outline.add_file(&input.text());
        (outline.class("node1"), outline.has_usual_settings("node1"), outline.mentions("port"))
    });
}

#[test]
fn resolved_settings() {
    let sample = "hostname node1\nport 22\nforwardagent no\nidentityfile ~/.ssh/id_ed25519\nrekeylimit 1073741824 3600\n\
                  serveraliveinterval 15\nserveralivecountmax 3\nkexalgorithms curve25519-sha256,ecdh-sha2-nistp256\n\
                  ciphers aes128-ctr\nmacs hmac-sha2-256\nhostkeyalgorithms ssh-ed25519,rsa-sha2-512\nsendenv LC_*\n\
                  setenv A=b\nuserknownhostsfile ~/.ssh/known_hosts none\npreferredauthentications publickey\n";
    run([sample], |input| {
        let settings = Settings::parse(&input.text(), &Outline::default())?;
        let config = settings.client_config(&["ssh-ed25519"], true);
        Ok::<_, String>((config.preferred.key, settings.known_hosts_files().count(), settings.environment().len()))
    });
}

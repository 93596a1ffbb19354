//! A kubeconfig for a cluster's administrator, signed with that cluster's certificate authority.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose, SignatureAlgorithm};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::Signer;
use serde_json::{Value, json};
use x509_parser::time::ASN1Time;

const LIFETIME: Duration = Duration::from_hours(365 * 24);
/// A certificate is valid from this long ago, since the API server's clock may be behind ours.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

pub struct Kubeconfig<'a> {
    pub cluster_name: &'a str,
    pub server: &'a str,
    /// The authority's certificate, in PEM.
    pub authority: &'a [u8],
}

impl Kubeconfig<'_> {
    /// Returns the kubeconfig's text. The `key` is the authority's, in PEM. An error names the part that is wrong.
    pub fn issue(&self, key: &[u8], now: Timestamp) -> Result<String, String> {
        let key = AuthorityKey::read(key).ok_or("tls.key is no RSA, ECDSA or Ed25519 key in PEM")?;
        let certificate = CertificateDer::from_pem_slice(self.authority).ok();
        let issuer = certificate.and_then(|certificate| Issuer::from_ca_cert_der(&certificate, key).ok());
        let issuer = issuer.ok_or("tls.crt is no certificate in PEM")?;
        let now = ASN1Time::from_timestamp(now.as_second()).map_err(|error| error.to_string())?.to_datetime();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "kubernetes-admin");
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.not_before = now - CLOCK_SKEW;
        params.not_after = now + LIFETIME;
        let own_key = KeyPair::generate().map_err(|error| error.to_string())?;
        let certificate = params.signed_by(&own_key, &issuer).map_err(|error| error.to_string())?;

        let name = self.cluster_name;
        let user = format!("{name}-admin");
        let context = format!("{user}@{name}");
        let credentials = json!({
            "client-certificate-data": STANDARD.encode(certificate.pem()),
            "client-key-data": STANDARD.encode(own_key.serialize_pem()),
        });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": self.cluster()}],
            "users": [{"name": user, "user": credentials}],
            "contexts": [{"name": context, "context": {"cluster": name, "user": user}}],
            "current-context": context,
        });
        serde_saphyr::to_string(&kubeconfig).map_err(|error| error.to_string())
    }

    /// Returns when a `stored` kubeconfig is halfway through its life, or `None` if it is not one for this cluster.
    pub fn renewal_time(&self, stored: &[u8]) -> Option<Timestamp> {
        let stored: Value = serde_saphyr::from_slice(stored).ok()?;
        if stored["clusters"][0]["cluster"] != self.cluster() {
            return None;
        }
        let pem = STANDARD.decode(stored["users"][0]["user"]["client-certificate-data"].as_str()?).ok()?;
        let der = CertificateDer::from_pem_slice(&pem).ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?.checked_sub(LIFETIME / 2).ok()
    }

    fn cluster(&self) -> Value {
        json!({"server": self.server, "certificate-authority-data": STANDARD.encode(self.authority)})
    }
}

/// An authority's private key. rustls reads it, since rcgen reads only PKCS #8 and kubeadm writes PKCS #1.
struct AuthorityKey {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
}

impl AuthorityKey {
    fn read(pem: &[u8]) -> Option<Self> {
        #[allow(deprecated, reason = "it is the provider that kube and tonic use")]
        let provider = rustls::crypto::ring::default_provider();
        let key = provider.key_provider.load_private_key(PrivateKeyDer::from_pem_slice(pem).ok()?).ok()?;
        let schemes = [
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
        ];
        schemes
            .into_iter()
            .find_map(|(scheme, algorithm)| Some(Self { signer: key.choose_scheme(&[scheme])?, algorithm }))
    }
}

impl rcgen::SigningKey for AuthorityKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).or(Err(rcgen::Error::RemoteKeyError))
    }
}

impl rcgen::PublicKeyData for AuthorityKey {
    /// An issuer's public key goes into no certificate that it signs.
    fn der_bytes(&self) -> &[u8] {
        &[]
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

#[cfg(test)]
mod tests {
    use engine::time::after;

    use super::*;

    #[test]
    fn a_kubeconfig_is_renewed_halfway_or_once_its_cluster_has_changed() {
        let authority = rcgen::generate_simple_self_signed([]).unwrap();
        let (certificate, key) = (authority.cert.pem(), authority.signing_key.serialize_pem());
        let wanted = Kubeconfig { cluster_name: "c", server: "https://a:1", authority: certificate.as_bytes() };
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let issued = wanted.issue(key.as_bytes(), now).unwrap();
        assert_eq!(wanted.renewal_time(issued.as_bytes()), Some(after(now, LIFETIME / 2)));
        assert_eq!(Kubeconfig { server: "https://b:1", ..wanted }.renewal_time(issued.as_bytes()), None);
        assert!(wanted.issue(certificate.as_bytes(), now).unwrap_err().starts_with("tls.key"));
        assert!(Kubeconfig { authority: b"", ..wanted }.issue(key.as_bytes(), now).unwrap_err().starts_with("tls.crt"));
    }
}

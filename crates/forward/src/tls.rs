//! TLS 1.3 with raw public keys (RFC 7250). Each end takes only the keys that it was given.

use std::{io, net::TcpStream, sync::Arc};

use millpond_model::{Error, Result, error};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, ServerConfig, ServerConnection, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};

use crate::{Identity, PublicKey};

/// What comes before an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

pub(crate) struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub fn new(identity: &Identity, pinned: Vec<PublicKey>) -> Result<Self> {
        Self::configure(identity, pinned).map_err(|cause| error!(Invalid, "cannot set up TLS: {cause}"))
    }

    fn configure(identity: &Identity, keys: Vec<PublicKey>) -> Result<Self, rustls::Error> {
        // The first is the fastest where the processor has AES.
        let cipher_suites = vec![
            ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
            ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ];
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider is a long C build"
        )]
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
        let private = PrivatePkcs8KeyDer::from(identity.pkcs8.clone());
        let own = Arc::new(CertifiedKey::new(
            vec![[&KEY_PREFIX[..], &identity.public.0].concat().into()],
            provider.key_provider.load_private_key(private.into())?,
        ));
        let pins = Arc::new(Pins { keys, provider: provider.clone() });
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(pins.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone())));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(pins)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        server.send_tls13_tickets = 0;
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }

    /// Returns after the handshake, with the peer's key.
    pub fn secure(&self, mut socket: &TcpStream, dialled: bool) -> io::Result<(Connection, PublicKey)> {
        let name = ServerName::from(socket.peer_addr()?.ip());
        let mut connection = match dialled {
            true => ClientConnection::new(self.client.clone(), name).map(Connection::from),
            false => ServerConnection::new(self.server.clone()).map(Connection::from),
        }
        .map_err(io::Error::other)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut socket)?;
        }
        let key = connection.peer_certificates().and_then(<[_]>::first).and_then(key_in);
        Ok((connection, key.ok_or_else(|| io::Error::other("the peer showed no key"))?))
    }
}

/// `Denied` if either end has refused the other's key.
pub(crate) fn explain(cause: io::Error) -> Error {
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            error!(Denied, "its key is not one that was given here; `millpond key` there prints it")
        }
        Some(rustls::Error::AlertReceived(AlertDescription::AccessDenied)) => {
            error!(
                Denied,
                "it does not accept this site's key; give it the one that `millpond key` prints here"
            )
        }
        _ if cause.kind() == io::ErrorKind::WouldBlock => error!(Unavailable, "it has fallen silent"),
        _ => error!(Unavailable, "{cause}"),
    }
}

fn key_in(raw: &CertificateDer) -> Option<PublicKey> {
    raw.strip_prefix(&KEY_PREFIX)?.try_into().ok().map(PublicKey)
}

#[derive(Debug)]
struct Pins {
    keys: Vec<PublicKey>,
    provider: Arc<CryptoProvider>,
}

impl Pins {
    fn check(&self, raw: &CertificateDer) -> Result<(), rustls::Error> {
        let is_pinned = key_in(raw).is_some_and(|key| self.keys.contains(&key));
        if is_pinned { Ok(()) } else { Err(CertificateError::ApplicationVerificationFailure.into()) }
    }
}

/// The methods that the two traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            raw: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            let (key, algorithms) = (
                SubjectPublicKeyInfoDer::from(raw.as_ref()),
                &self.provider.signature_verification_algorithms,
            );
            verify_tls13_signature_with_raw_key(message, &key, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pins {
    fn verify_server_cert(
        &self,
        raw: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(raw).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pins {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        raw: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(raw).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

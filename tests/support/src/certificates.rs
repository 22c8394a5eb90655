//! Certificate authorities and the certificates they sign, as PEM files in a temporary directory.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};

use openssl::asn1::Asn1Time;
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};
use tempfile::{NamedTempFile, TempDir};

/// A certificate and its key. The files are deleted when the issuing `Certificates` is dropped.
#[derive(Debug)]
pub struct Identity {
    pub certificate_path: PathBuf,
    /// Unencrypted PKCS#8. For another format, encode `key` and use `Certificates::write_file`.
    pub key_path: PathBuf,
    pub certificate: X509,
    pub key: PKey<Private>,
}

#[derive(Debug)]
pub struct Certificates {
    pub ca: Identity,
    /// An authority that signed none of the other certificates.
    pub other_ca: Identity,
    /// Valid only for `localhost`, so connecting to `127.0.0.1` causes a host name mismatch.
    pub server: Identity,
    issuer: Issuer,
}

impl Certificates {
    /// Uses elliptic-curve keys, which are fast to generate.
    pub fn generate() -> Certificates {
        Certificates::generate_in(&env::temp_dir())
    }

    /// Creates the files under `parent`. A static is never dropped, so it should pass a directory
    /// that is deleted by other means.
    pub fn generate_in(parent: &Path) -> Certificates {
        Certificates::with_keys(parent, || {
            let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
            PKey::from_ec_key(EcKey::generate(&curve)?)
        })
    }

    pub fn generate_rsa() -> Certificates {
        Certificates::with_keys(&env::temp_dir(), generate_rsa_key)
    }

    fn with_keys(parent: &Path, generate_key: KeyGenerator) -> Certificates {
        let directory = TempDir::new_in(parent).unwrap();
        let issuer = Issuer { directory, generate_key };
        let ca = issuer.issue("Test CA", None).unwrap();
        Certificates {
            other_ca: issuer.issue("Unrelated CA", None).unwrap(),
            server: issuer.issue("localhost", Some(&ca)).unwrap(),
            ca,
            issuer,
        }
    }

    /// Issues a client certificate for `role`, signed by `ca`.
    pub fn issue_client(&self, role: &str) -> Identity {
        self.issuer.issue(role, Some(&self.ca)).unwrap()
    }

    /// Like `issue_client`, but always with an RSA key.
    pub fn issue_rsa_client(&self, role: &str) -> Identity {
        self.issuer.sign_certificate(generate_rsa_key().unwrap(), role, Some(&self.ca)).unwrap()
    }

    /// Writes `contents`, such as a bundle or a re-encoded key, to a new file in the directory.
    pub fn write_file(&self, contents: &[u8]) -> PathBuf {
        self.issuer.write(contents)
    }
}

type KeyGenerator = fn() -> Result<PKey<Private>, ErrorStack>;

fn generate_rsa_key() -> Result<PKey<Private>, ErrorStack> {
    PKey::from_rsa(Rsa::generate(2048)?)
}

#[derive(Debug)]
struct Issuer {
    directory: TempDir,
    generate_key: KeyGenerator,
}

impl Issuer {
    /// If `signer` is `None`, issues a self-signed CA certificate.
    fn issue(&self, name: &str, signer: Option<&Identity>) -> Result<Identity, ErrorStack> {
        self.sign_certificate((self.generate_key)()?, name, signer)
    }

    fn sign_certificate(
        &self,
        key: PKey<Private>,
        name: &str,
        signer: Option<&Identity>,
    ) -> Result<Identity, ErrorStack> {
        const X509_VERSION_3: i32 = 2;

        let mut subject = X509Name::builder()?;
        subject.append_entry_by_nid(Nid::COMMONNAME, name)?;
        let subject = subject.build();
        let mut serial = BigNum::new()?;
        serial.rand(64, MsbOption::MAYBE_ZERO, false)?;

        let mut builder = X509::builder()?;
        builder.set_version(X509_VERSION_3)?;
        builder.set_serial_number(&*serial.to_asn1_integer()?)?;
        builder.set_subject_name(&subject)?;
        builder.set_pubkey(&key)?;
        builder.set_not_before(&*Asn1Time::days_from_now(0)?)?;
        builder.set_not_after(&*Asn1Time::days_from_now(30)?)?;
        if let Some(signer) = signer {
            let context = builder.x509v3_context(Some(&signer.certificate), None);
            let host_name = SubjectAlternativeName::new().dns(name).build(&context)?;
            builder.append_extension(host_name)?;
            builder.set_issuer_name(signer.certificate.subject_name())?;
            builder.sign(&signer.key, MessageDigest::sha256())?;
        } else {
            builder.append_extension(BasicConstraints::new().critical().ca().build()?)?;
            builder.set_issuer_name(&subject)?;
            builder.sign(&key, MessageDigest::sha256())?;
        }
        let certificate = builder.build();

        Ok(Identity {
            certificate_path: self.write(&certificate.to_pem()?),
            key_path: self.write(&key.private_key_to_pem_pkcs8()?),
            certificate,
            key,
        })
    }

    /// The file has mode 0600, which libpq requires for a key.
    fn write(&self, contents: &[u8]) -> PathBuf {
        let mut file = NamedTempFile::new_in(&self.directory).unwrap();
        file.write_all(contents).unwrap();
        file.into_temp_path().keep().unwrap()
    }
}

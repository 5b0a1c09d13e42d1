//! The files that let a node into its ledger.

use std::path::{PathBuf, absolute};

use crate::error::usage;

/// PEM files for TLS to a bucket or to etcd, and a user there.
#[derive(Clone, Default, PartialEq)]
pub struct LedgerFiles {
    pub bucket_ca: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl LedgerFiles {
    /// The same, with paths that hold in any folder.
    pub(crate) fn absolute(&self) -> anyhow::Result<Self> {
        let mut files = self.clone();
        let Self { bucket_ca, ca, cert, key, password_file, .. } = &mut files;
        for path in [bucket_ca, ca, cert, key, password_file].into_iter().flatten() {
            *path = absolute(&*path).map_err(usage)?;
        }
        Ok(files)
    }

    /// Their lines in a configuration.
    pub(crate) fn settings(&self) -> anyhow::Result<Vec<String>> {
        let user = self.user.as_ref().map(PathBuf::from);
        let values = [
            ("bucket_ca", &self.bucket_ca),
            ("etcd_ca", &self.ca),
            ("etcd_cert", &self.cert),
            ("etcd_key", &self.key),
            ("etcd_password_file", &self.password_file),
            ("etcd_user", &user),
        ];
        let line = |(key, value): (&str, &Option<PathBuf>)| {
            let path = value.as_ref()?;
            let text =
                path.to_str().ok_or_else(|| usage(format!("the path {path:?} is not UTF-8")));
            Some(text.map(|text| format!("{key} = {}", toml::Value::from(text))))
        };
        values.into_iter().filter_map(line).collect()
    }
}

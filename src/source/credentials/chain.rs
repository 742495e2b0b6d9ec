//! The standard AWS chain, with two differences: it reads its files anew, and a chosen profile is the only source.

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};

use super::login::login_keys;
use crate::util::{Error, Result, chain};

/// Where to look for the AWS configuration. What is not given comes from variables and files.
///
/// It caches nothing, so it belongs behind a [`CredentialsCache`](super::CredentialsCache).
#[derive(Clone, Debug, Default)]
pub(crate) struct Chain {
    region: Option<Region>,
    profile: Option<String>,
    endpoint_url: Option<String>,
}

impl Chain {
    pub fn new(region: Option<Region>, profile: Option<String>, endpoint_url: Option<String>) -> Self {
        Self { region, profile, endpoint_url }
    }

    pub async fn load(self) -> Result<SdkConfig> {
        self.require_profile().await?;
        let config = self.loader().load().await;
        let chain = Self { region: config.region().cloned(), ..self };
        if let Some(name) = &chain.profile
            && let Err(CredentialsError::CredentialsNotLoaded(_)) = chain.look_up().await
        {
            let problem = format!("{name:?} gives no credentials, and those of another identity are never used for it");
            let advice = "add keys, a role or a login to the profile, or pass --region in its place";
            return Err(Error::setting("--profile", format_args!("{problem}; {advice}")));
        }
        Ok(config.into_builder().credentials_provider(SharedCredentialsProvider::new(chain)).build())
    }

    fn loader(&self) -> ConfigLoader {
        let mut loader = aws_config::from_env();
        if let Some(region) = &self.region {
            loader = loader.region(region.clone());
        }
        if let Some(profile) = &self.profile {
            loader = loader.profile_name(profile);
        }
        if let Some(url) = &self.endpoint_url {
            loader = loader.endpoint_url(url);
        }
        loader
    }

    /// A mistyped profile must not fall back on the keys of another account.
    async fn require_profile(&self) -> Result<()> {
        let Some(name) = &self.profile else { return Ok(()) };
        let profiles =
            aws_config::profile::load(&Default::default(), &Default::default(), &Default::default(), None).await;
        match profiles.map_err(|cause| Error::setting("--profile", chain(&cause)))?.get_profile(name) {
            Some(_) => Ok(()),
            None => Err(Error::setting(
                "--profile",
                format_args!("{name:?} is in neither the AWS config file nor the credentials file"),
            )),
        }
    }

    async fn look_up(&self) -> provider::Result {
        let outcome = self.ask_sdk().await;
        // This is the SDK's answer once its chain has come to a profile that it cannot use.
        if let Err(CredentialsError::InvalidConfiguration(_)) = outcome {
            let selected = self.profile.clone().map(Into::into);
            let profiles =
                aws_config::profile::load(&Default::default(), &Default::default(), &Default::default(), selected)
                    .await;
            if let Ok(profiles) = profiles
                && let Some(keys) = login_keys(&profiles).await
            {
                return keys;
            }
        }
        outcome
    }

    /// The SDK keeps a parsed file for as long as its provider lives, so each lookup builds a new provider.
    async fn ask_sdk(&self) -> provider::Result {
        let Some(name) = &self.profile else {
            let config = self.loader().load().await;
            let standard = config.credentials_provider().ok_or_else(CredentialsError::not_loaded_no_source)?;
            return standard.provide_credentials().await;
        };
        let in_region = ProviderConfig::without_region().with_region(self.region.clone());
        let profile = ProfileFileCredentialsProvider::builder().configure(&in_region).profile_name(name).build();
        profile.provide_credentials().await
    }
}

impl ProvideCredentials for Chain {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.look_up())
    }
}

use std::sync::atomic::{AtomicU32, Ordering};

use tokio::time::sleep;

use super::*;

/// A name server whose answers can be changed, and a resolver that asks it.
struct Fixture {
    resolver: Resolver,
    reply: Arc<Mutex<(Duration, Answer)>>,
    asked: Arc<AtomicU32>,
}

fn host() -> Host {
    "store.test".parse().unwrap()
}

fn ips(last_bytes: &[u8]) -> Vec<SocketAddr> {
    last_bytes.iter().map(|last| ([10, 0, 0, *last], 0).into()).collect()
}

impl Fixture {
    fn answering(last_bytes: &[u8]) -> Self {
        let reply = Arc::new(Mutex::new((Duration::ZERO, Ok(ips(last_bytes).into()))));
        let asked = Arc::<AtomicU32>::default();
        let next = reply.clone();
        let count = asked.clone();
        let resolver = Resolver::new(move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            let (delay, answer) = next.lock().clone();
            sleep(delay).map(|()| answer).boxed()
        });
        Self { resolver, reply, asked }
    }

    /// Changes the answer, and waits until the last one is no longer fresh.
    async fn answer_after(&self, delay: Duration, answer: Answer) {
        *self.reply.lock() = (delay, answer);
        sleep(FRESH_FOR).await;
    }

    async fn resolve(&self) -> Result<Vec<SocketAddr>, LookupError> {
        self.resolver.resolve(&host()).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_is_followed_and_an_address_that_has_answered_goes_first() {
    let fixture = Fixture::answering(&[1, 2]);
    assert_eq!(fixture.resolve().await, Ok(ips(&[1, 2])));
    fixture.resolver.prefer(&host(), ips(&[2])[0].ip());
    fixture.answer_after(USE_STALE_AFTER / 2, Ok(ips(&[3, 2, 4]).into())).await;
    assert_eq!(fixture.resolve().await, Ok(ips(&[2, 3, 4])));
}

#[tokio::test(start_paused = true)]
async fn the_last_good_answer_outlives_the_name_server_which_is_asked_once_at_a_time() {
    let fixture = Fixture::answering(&[1]);
    fixture.resolve().await.unwrap();
    fixture.answer_after(Duration::from_secs(10), Err(LookupError::Unanswered(host()))).await;
    for _ in 0..25 {
        let began = Instant::now();
        assert_eq!(fixture.resolve().await, Ok(ips(&[1])));
        assert!(began.elapsed() <= USE_STALE_AFTER);
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(fixture.asked.load(Ordering::Relaxed), 1 + 3);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_denied_is_forgotten() {
    let fixture = Fixture::answering(&[1]);
    fixture.resolve().await.unwrap();
    for error in [LookupError::NoSuchName(host()), LookupError::Unanswered(host())] {
        fixture.answer_after(Duration::ZERO, Err(error.clone())).await;
        assert_eq!(fixture.resolve().await, Err(error));
    }
}

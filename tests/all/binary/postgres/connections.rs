use serde_json::json;

use super::{EVENTS, pairs, start, until_all_stored_once};
use crate::support::postgres::PASSWORD;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tls_is_verified_as_sslmode_says() {
    let (mut world, mut database) = start(1, EVENTS).await;
    world.settings["sink"]["url"] = format!("{}?sslmode=require", database.url()).into();
    world.start("check").exits(1).await.saying(&["TLS"]);
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    database.write_file("data/server.crt", &own.cert.pem());
    database.write_file("data/server.key", &own.signing_key.serialize_pem());
    database.as_admin("ALTER SYSTEM SET ssl = on");
    database.crash();
    database.resume();
    std::fs::write(world.path("own.pem"), own.cert.pem()).unwrap();
    std::fs::write(world.path("other.pem"), other.cert.pem()).unwrap();
    for (host, query, code) in [
        ("localhost", "sslmode=verify-full&sslrootcert=own.pem", 0),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=own.pem", 1),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=own.pem", 0),
        ("localhost", "sslmode=verify-full", 1),
        ("localhost", "sslmode=require&sslrootcert=other.pem", 1),
        ("localhost", "sslmode=require&channel_binding=require", 0),
        ("localhost", "sslrootcert=absent.pem", 2),
    ] {
        world.settings["sink"]["url"] = format!("{}?{query}", database.url().replace("127.0.0.1", host)).into();
        world.start("check").exits(code).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn delivery_resumes_after_a_restart_with_a_rotated_password_and_parks_nothing() {
    let (mut world, mut database) = start(2, EVENTS).await;
    std::fs::write(world.path("password"), format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    database.as_admin(&format!("CREATE ROLE job LOGIN IN ROLE writer PASSWORD '{PASSWORD}'"));
    world.settings["sink"]["url"] = format!("postgres://job@127.0.0.1:{}/shop", database.port).into();
    world.settings["sink"]["password_file"] = "password".into();
    world.settings["dmux"] = json!({"sideline": {}});
    let run = world.start("run");
    world.write(20, 4);
    until_all_stored_once(&world, &database).await;
    database.as_admin("ALTER ROLE job PASSWORD 'the next one'");
    database.crash();
    world.write(20, 4);
    run.until_stderr("sink failing").await;
    database.resume();
    std::fs::write(world.path("password"), "the next one").unwrap();
    until_all_stored_once(&world, &database).await;
    assert!(!run.stop().await.stderr().contains(PASSWORD));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn check_names_a_missing_table_column_or_right_and_writes_nothing() {
    let (mut world, database) = start(1, "").await;
    world.start("check").exits(1).await.saying(&["no table \"events\""]);
    database.sql(&format!("{EVENTS}; REVOKE INSERT ON events FROM writer"));
    world.start("check").exits(1).await.saying(&["permission denied"]);
    database.sql("GRANT INSERT ON events TO writer; ALTER TABLE events SET UNLOGGED");
    world.start("check").exits(1).await.saying(&["UNLOGGED"]);
    database.sql("ALTER TABLE events SET LOGGED");
    world.succeeds("check").await.saying(&["_key, n"]);
    world.settings["sink"]["columns"] = json!([{"name": "cents"}]);
    world.start("check").exits(1).await.saying(&["no column \"cents\""]);
    assert_eq!((database.sql("SELECT to_regclass('shardmux_positions')"), pairs(&database)), (String::new(), vec![]));
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn memory_keeps_to_the_bound_while_the_database_takes_no_rows() {
    let schema = "CREATE TABLE events (_data text); REVOKE INSERT ON events FROM writer";
    let (mut world, database) = start(4, schema).await;
    world.settings["source"]["max_buffer"] = "16MiB".into();
    for key in 0..300 {
        world.kinesis.put("orders", &key.to_string(), &[b'x'; 900_000]);
    }
    let run = world.start("run");
    run.until_stderr("suppressed").await;
    database.sql("GRANT INSERT ON events TO writer");
    crate::support::until("all rows", || database.sql("SELECT count(*) FROM events") == "300").await;
    assert!(run.peak_mebibytes() < 16 + 128, "{} MiB", run.peak_mebibytes());
}
